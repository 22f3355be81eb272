// The zeros that fill the last tiles of scales. Blocks at the grid's end store them, and no more.
//
// A thread has one row of one tile. First come the rows of x, if their last tile is short of
// blocks, and then the last tiles of rows: see `Row.padding_threads`.

DEVICE void pad_scales(const Arguments& a, const Table& t) {
    const long long rows = t.numbers[3], stride = t.numbers[4], blocks = row_blocks(t);
    const long long thread = (blockIdx.x - t.blocks) * blockDim.x * blockDim.y + thread_number();
    const long long beyond = thread - (blocks % TILE_BLOCKS ? rows : 0);
    const long long row = beyond < 0 ? thread : rows / TILE_ROWS * TILE_ROWS + beyond % TILE_ROWS;
    const long long first = (beyond < 0 ? blocks / TILE_BLOCKS : beyond / TILE_ROWS) * TILE_BLOCKS;
    if (beyond >= 0 && (rows % TILE_ROWS == 0 || row < rows || first >= blocks)) return;

    const scale_out_layout::Item zero = {};
    char* const start = a.scale_out.data + (long long)tiled_place<unsigned long long>(row, first, blocks) * stride;
    UNROLL for (int i = 0; i < TILE_BLOCKS; ++i)
        if (row >= rows || first + i >= blocks) memcpy(start + i * stride, &zero, sizeof zero);
}
