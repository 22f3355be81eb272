// The sums of the backward pass.

// Over a slice, for dx.
template <int CHAINS>
struct ProjectionSums : Sums<1 + CENTERED + CORRECTS_MEAN, CHAINS> {
    enum { G_XHAT, G, XHAT };

    DEVICE void add_element(int e, real g, real xhat) {
        this->add_product(G_XHAT, e, g, xhat);
        this->add(G, e, g);
        this->add(XHAT, e, xhat);
    }

    DEVICE Projected<real> operator[](int u) const {
        return {this->of[G][u], this->of[G_XHAT][u], this->of[XHAT][u]};
    }
};

// Over all that shares a parameter, for dweight and dbias. They are stored in GRADIENTS, which are
// either those very arrays or tables of partial sums.
template <int CHAINS>
struct ParameterSums : Sums<HAS_DWEIGHT + HAS_DBIAS, CHAINS> {
    enum { dweight = 0, dbias = HAS_DWEIGHT };

    DEVICE void add_element(int e, real upstream, real xhat) {
        if (HAS_DWEIGHT) this->add_product(dweight, e, upstream, xhat);
        if (HAS_DBIAS) this->add(dbias, e, upstream);
    }

#define STORE_GRADIENT(name)                                                       \
    UNROLL for (int e = 0; e < PACK; ++e) values[e] = this->of[name][e % CHAINS]; \
    a.name.store(g, place, values);
    DEVICE void store(const Arguments& a, const Geometry& g, Place place) const {
        real values[PACK];
        GRADIENTS(STORE_GRADIENT)
    }
};
