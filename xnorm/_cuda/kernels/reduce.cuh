// Sums and votes among the threads of a team. Every thread must call, and every thread gets the
// same bits. The order of a sum depends on the block's shape alone.
//
// blockDim.x is a power of two or a multiple of WARP, and a block is made of whole warps.

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffff;

template <class T>
DEVICE T shuffled(T v, int distance) { return __shfl_xor_sync(WHOLE_WARP, v, distance, WARP); }

template <class T, int N>
DEVICE Values<T, N> shuffled(Values<T, N> values, int distance) {
    UNROLL for (T& v : values.of) v = shuffled(v, distance);
    return values;
}

// These "sum" v[m][n] for each m < M and n < N. `How` says what that means for each m.
#define EACH_VALUE UNROLL for (int m = 0; m < M; ++m) UNROLL for (int n = 0; n < N; ++n)

struct Adding {
    template <class T> static DEVICE T none(int) { return 0; }
    template <class T> static DEVICE void join(int, T& a, T b) { a += b; }
};

// The sums that need the same shape of shared memory take turns in it.
template <class Array>
DEVICE Array& shared() {
    __shared__ Array array;
    return array;
}

// Over the lanes of a warp whose numbers differ by least, 2 * least, ..., less than `beyond`.
template <class How, int N, class T, int M, int COLUMNS>
DEVICE void warp_sum(T (&v)[M][COLUMNS], int least, int beyond) {
    for (int distance = least; distance < beyond; distance *= 2) {
        EACH_VALUE How::join(m, v[m][n], shuffled(v[m][n], distance));
    }
}

#if CLUSTER > 1
// Which of two buffers a thread's last sum used. It is the thread's own, and would cost a register.
enum Buffer : char { EVEN, ODD, NEITHER };
DEVICE Buffer& last_buffer() {
    __shared__ Buffer of_thread[MAX_THREADS];
    return of_thread[threadIdx.x];
}

DEVICE void enter_cluster() {
    last_buffer() = NEITHER;
    __cluster_barrier_arrive_relaxed();  // this block runs; with nothing to publish, no fence
}

// Each block writes its sums into the shared memory of all, and adds them up in rank order. So none
// reads another's memory, and any may exit once it has its sums.
//
// A barrier costs a fence and empties the L1 cache, so a sum has only one. The buffers alternate:
// a block that has passed the last sum's barrier knows that all have read the sum before that.
template <class How, int N, class T, int M, int COLUMNS>
DEVICE void sum_over_cluster(T (&v)[M][COLUMNS]) {
    auto& buffers = shared<T[2][M][N][CLUSTER]>();
    if (last_buffer() == NEITHER) __cluster_barrier_wait();  // all blocks run
    last_buffer() = last_buffer() == EVEN ? ODD : EVEN;
    auto& of_block = buffers[last_buffer()];
    if (threadIdx.x < CLUSTER) {
        auto& theirs = *static_cast<decltype(&of_block)>(__cluster_map_shared_rank(of_block, threadIdx.x));
        EACH_VALUE theirs[m][n][block_rank()] = v[m][n];
    }
    __cluster_barrier_arrive();  // this block has written
    __cluster_barrier_wait();    // all have
    EACH_VALUE {
        v[m][n] = of_block[m][n][0];
        UNROLL for (int rank = 1; rank < CLUSTER; ++rank) How::join(m, v[m][n], of_block[m][n][rank]);
    }
}
#else
DEVICE void enter_cluster() {}
#endif

template <class How, int N, class T, int M, int COLUMNS>
DEVICE void sum_over_block_x(T (&v)[M][COLUMNS]) {
    if (blockDim.x < WARP) return warp_sum<How, N>(v, 1, blockDim.x);
    warp_sum<How, N>(v, 1, WARP);
    if (blockDim.x == WARP) return;
    auto& of_warp = shared<T[M][N][MAX_THREADS / WARP]>();
    const int warps = blockDim.x / WARP, first = threadIdx.y * warps, i = threadIdx.x % WARP;
    if (i == 0) EACH_VALUE of_warp[m][n][first + threadIdx.x / WARP] = v[m][n];
    __syncthreads();  // all warps have written
    EACH_VALUE v[m][n] = i < warps ? of_warp[m][n][first + i] : How::template none<T>(m);
    __syncthreads();  // all have read, so the next sum may write
    warp_sum<How, N>(v, 1, WARP);
}

template <class How, int N, class T, int M, int COLUMNS>
DEVICE void sum_over_x(T (&v)[M][COLUMNS]) {
    sum_over_block_x<How, N>(v);
#if CLUSTER > 1
    sum_over_cluster<How, N>(v);
#endif
}

// POOLED_TERMS values at a time.
#define EACH_POOLED EACH_VALUE if (m / POOLED_TERMS == turn)
template <class How, int N, class T, int M, int COLUMNS>
DEVICE void sum_over_y(T (&v)[M][COLUMNS]) {
    warp_sum<How, N>(v, blockDim.x, WARP);
    const int threads = blockDim.x * blockDim.y, pitch = max(int(blockDim.x), WARP);
    if (threads == pitch) return;
    auto& of_thread = shared<T[POOLED_TERMS][N][MAX_THREADS]>();
    UNROLL for (int turn = 0; turn * POOLED_TERMS < M; ++turn) {
        EACH_POOLED of_thread[m % POOLED_TERMS][n][thread_number()] = v[m][n];
        __syncthreads();  // all threads have written
        EACH_POOLED v[m][n] = of_thread[m % POOLED_TERMS][n][threadIdx.x];
        ROLLED for (int i = threadIdx.x + pitch; i < threads; i += pitch) {
            EACH_POOLED How::join(m, v[m][n], of_thread[m % POOLED_TERMS][n][i]);
        }
        __syncthreads();  // all have read, so the next sum may write
    }
}

// True if it is for any thread that this one must stay in step with. A team's lanes must agree,
// as they do on all that follows from their sums. So the vote of a cluster's one team is its own.
DEVICE bool any_team(bool condition) {
    if (!ACROSS && teams() == 1) return condition;
    const bool within_warps = ACROSS ? lanes() == 1 : lanes() <= WARP;
    return within_warps ? __any_sync(WHOLE_WARP, condition) : __syncthreads_or(condition);
}

// A thread's running sums of TERMS terms. Element e of a pack goes to chain e % CHAINS: more chains
// are shorter, and so more exact.
template <int TERMS, int CHAINS, class T = real, class How = Adding>
struct Sums {
    T of[TERMS][CHAINS];

    DEVICE Sums() {
        UNROLL for (int m = 0; m < TERMS; ++m) UNROLL for (T& v : of[m]) v = How::template none<T>(m);
    }

    DEVICE Values<T, TERMS> operator[](int e) const {
        Values<T, TERMS> sums;
        UNROLL for (int m = 0; m < TERMS; ++m) sums.of[m] = of[m][e % CHAINS];
        return sums;
    }

    DEVICE void set(int e, const Values<T, TERMS>& sums) {
        UNROLL for (int m = 0; m < TERMS; ++m) of[m][e % CHAINS] = sums.of[m];
    }

    DEVICE void join_chains() {
        UNROLL for (int m = 0; m < TERMS; ++m)
            UNROLL for (int e = 1; e < CHAINS; ++e) How::join(m, of[m][0], of[m][e]);
    }

    // Leaves the sums of the pack's unit u in (*this)[u].
    DEVICE void sum_over_lanes() {
        if constexpr (ACROSS) {
            sum_over_y<How, UNITS>(of);
        } else {
            join_chains();
            sum_over_x<How, 1>(of);
        }
    }

    DEVICE void sum_over_teams() {
        if constexpr (ACROSS) sum_over_block_x<How, CHAINS>(of);
        else sum_over_y<How, CHAINS>(of);
    }
};
