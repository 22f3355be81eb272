// A C interface to oneDNN for onednn.py: prepare a case's primitives once, then run them often.
#include <omp.h>

#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <vector>

using namespace dnnl;

// Mirrored by Request in onednn.py. A null buffer is one that the case does not have.
struct Request {
    int64_t type, ndim, dims[4], strides[4];
    int64_t groups, centred, silu, fuse_silu;
    double eps;
    void *x, *residual, *dy, *weight, *bias, *y, *total, *dx, *dweight, *dbias, *mean, *var;
};

namespace {

struct Step {
    primitive kernel;
    std::vector<memory> buffers;
    std::vector<dnnl_exec_arg_t> arguments;
};

struct Job {
    engine cpu{engine::kind::cpu, 0};
    stream queue{cpu};
    std::vector<Step> steps;

    void add(const primitive_desc &description, std::vector<std::pair<int, void *>> buffers) {
        Step step{primitive(description), {}, {}};
        for (auto [role, data] : buffers) {
            memory::desc layout = description.query_md(query::exec_arg_md, role);
            if (!data || layout.is_zero()) continue;
            step.buffers.emplace_back(layout, cpu, data);
            step.arguments.push_back({role, step.buffers.back().get()});
        }
        steps.push_back(step);
    }

    void run() {
        for (const Step &step : steps)
            dnnl_primitive_execute(step.kernel.get(), queue.get(), step.arguments.size(),
                                   step.arguments.data());
        queue.wait();
    }
};

void build(Job &job, const Request &r) {
    const memory::desc data({r.dims, r.dims + r.ndim}, memory::data_type(r.type),
                            memory::dims(r.strides, r.strides + r.ndim));
    const float eps = r.eps;
    const auto flags = normalization_flags::use_scale |
                       (r.centred ? normalization_flags::use_shift : normalization_flags::rms_norm);
    const auto pass = r.dy ? prop_kind::forward_training : prop_kind::forward_inference;
    primitive_attr attributes;
    if (r.silu && r.fuse_silu) {
        post_ops silu;
        silu.append_eltwise(algorithm::eltwise_swish, 1, 0);
        attributes.set_post_ops(silu);
    }

    // The forward pass runs once now if the case is backward, to save the statistics.
    auto add_passes = [&](const auto &forward, auto backward) {
        job.add(forward, {{DNNL_ARG_SRC, r.residual ? r.total : r.x}, {DNNL_ARG_DST, r.y},
                          {DNNL_ARG_SCALE, r.weight}, {DNNL_ARG_SHIFT, r.bias},
                          {DNNL_ARG_MEAN, r.mean}, {DNNL_ARG_VARIANCE, r.var}});
        if (!r.dy) return;
        job.run();
        job.steps.clear();
        job.add(backward(), {{DNNL_ARG_SRC, r.x}, {DNNL_ARG_DIFF_DST, r.dy},
                             {DNNL_ARG_SCALE, r.weight}, {DNNL_ARG_MEAN, r.mean},
                             {DNNL_ARG_VARIANCE, r.var}, {DNNL_ARG_DIFF_SRC, r.dx},
                             {DNNL_ARG_DIFF_SCALE, r.dweight}, {DNNL_ARG_DIFF_SHIFT, r.dbias}});
    };

    if (r.residual)
        job.add(binary::primitive_desc(job.cpu, algorithm::binary_add, data, data, data),
                {{DNNL_ARG_SRC_0, r.x}, {DNNL_ARG_SRC_1, r.residual}, {DNNL_ARG_DST, r.total}});
    if (r.groups) {
        group_normalization_forward::primitive_desc forward(job.cpu, pass, data, data, r.groups,
                                                            eps, flags, attributes);
        add_passes(forward, [&] {
            return group_normalization_backward::primitive_desc(
                job.cpu, prop_kind::backward, data, data, data, r.groups, eps, flags, forward);
        });
    } else {
        layer_normalization_forward::primitive_desc forward(job.cpu, pass, data, data, eps, flags,
                                                            attributes);
        add_passes(forward, [&] {
            return layer_normalization_backward::primitive_desc(job.cpu, prop_kind::backward, data,
                                                                data, data, eps, flags, forward);
        });
    }
    if (r.silu && !r.fuse_silu)
        job.add(eltwise_forward::primitive_desc(job.cpu, pass, algorithm::eltwise_swish, data, data,
                                                1.f, 0.f),
                {{DNNL_ARG_SRC, r.y}, {DNNL_ARG_DST, r.y}});
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null if oneDNN has no primitive for the request on this CPU.
void *prepare(const Request *request, int threads) {
    omp_set_num_threads(threads);
    auto job = std::make_unique<Job>();
    try {
        build(*job, *request);
    } catch (const error &failure) {
        if (failure.status == dnnl_unimplemented) return nullptr;
        throw;
    }
    return job.release();
}

void run(void *job) { static_cast<Job *>(job)->run(); }

void release(void *job) { delete static_cast<Job *>(job); }

const dnnl_version_t *library_version() { return dnnl_version(); }
}
#pragma GCC visibility pop
