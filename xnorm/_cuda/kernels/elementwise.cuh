// An ElementwiseKernel is given each item's bits, as an unsigned integer.

template <class Value, class Item, class Bits>
DEVICE Value loaded(Bits bits) {
    Item item;
    memcpy(&item, &bits, sizeof item);
    return widened<Value>(item);
}

template <class Item, class Bits>
DEVICE void store(Bits& place, real value) {
    const Item item = rounded<Item>(value);
    Bits bits;  // a copy straight to memory could go byte by byte
    memcpy(&bits, &item, sizeof bits);
    place = bits;
}
