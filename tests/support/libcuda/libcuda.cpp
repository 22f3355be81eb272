// As much of CUDA's driver and runtime as CuPy needs to allocate, copy, compile and launch.
// Device memory is the host's, and all work is done at once, whatever its stream.
// A graph captures launches only.
// What needs to know a kernel is left to the hooks of devices.py.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int DEVICES = 2;

// As in CUDA, a thread starts on device 0 with no context. The runtime binds one, the driver never.
thread_local int device = 0;
thread_local bool bound = false;

// A device has no context until the runtime first binds one, which takes much of its memory.
std::atomic<bool> has_context[DEVICES];

cudaError_t bind() {
    has_context[device] = bound = true;
    return cudaSuccess;
}

template <class Handle> cudaError_t create(Handle* handle) {
    static std::atomic<size_t> next{0x100};
    *handle = Handle(next++);
    return bind();
}

}  // namespace

#define NEEDS_CONTEXT \
    if (!bound) return CUDA_ERROR_INVALID_CONTEXT

extern "C" {

struct {
    int (*property)(const char* name);
    void* (*allocate)(int device, size_t bytes);
    CUmodule (*load)(int device, const void* cubin);
    CUfunction (*function)(CUmodule, const char* name);
    int (*static_shared)(CUfunction);
    CUresult (*allow_shared)(CUfunction, int bytes);
    CUresult (*occupancy)(int device, CUfunction, int threads, int bytes, int cluster, int* count);
    CUresult (*launch)(int device, CUfunction, const unsigned* sizes, CUstream, void** parameters);
    void (*begin_capture)(cudaStream_t);
    cudaGraph_t (*end_capture)(cudaStream_t);
    int (*is_capturing)(cudaStream_t);
    cudaError_t (*replay)(cudaGraphExec_t);
} hooks;

const char* error_text = "refused by the stand-in driver";

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
    *count = hooks.property("devices");
    return *count < 0 ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDevice(int* current) {
    *current = device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int wanted) {
    if (wanted < 0 || wanted >= DEVICES) return cudaErrorInvalidDevice;
    device = wanted;
    return bind();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "Stand-in");
    properties->major = hooks.property("major");
    properties->minor = hooks.property("minor");
    properties->multiProcessorCount = hooks.property("multiprocessors");
    properties->sharedMemPerBlockOptin = hooks.property("shared_bytes");
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = hooks.property("major"); break;
        case cudaDevAttrComputeCapabilityMinor: *value = hooks.property("minor"); break;
        case cudaDevAttrMultiProcessorCount: *value = hooks.property("multiprocessors"); break;
        default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return bind(); }

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = CUcontext(bound ? size_t(device) + 1 : 0);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice which, unsigned* flags, int* active) {
    return *flags = 0, *active = has_context[which], CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) {
    return *text = error_text, CUDA_SUCCESS;
}

// Memory. CuPy's pools seldom free any.

cudaError_t cudaMalloc(void** address, size_t bytes) {
    *address = hooks.allocate(device, bytes);
    return bind();
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    *address = malloc(bytes);
    return bind();
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return *free = *total = size_t(1) << 32, bind();
}

cudaError_t cudaFree(void*) { return bind(); }
cudaError_t cudaFreeHost(void* address) { return free(address), bind(); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
    *attributes = {};
    return bind();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
    return memmove(to, from, bytes), bind();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    return memmove(to, from, bytes), bind();
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return memset(to, value, bytes), bind();
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
    return memset(to, value, bytes), bind();
}

// Streams and events

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return create(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return bind(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return bind(); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatus(hooks.is_capturing(stream)), bind();
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return bind(); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return bind(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return bind(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return bind(); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    return hooks.begin_capture(stream), bind();
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    return *graph = hooks.end_capture(stream), bind();
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) {
    return *exec = cudaGraphExec_t(graph), bind();
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) {
    return cudaGraphInstantiateWithFlags(exec, graph, 0);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t) { return bind(), hooks.replay(exec); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return bind(); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return bind(); }

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
    NEEDS_CONTEXT;
    *module = hooks.load(device, cubin);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    NEEDS_CONTEXT;
    *function = hooks.function(module, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    NEEDS_CONTEXT;
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = hooks.static_shared(function); break;
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    NEEDS_CONTEXT;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
    return hooks.allow_shared(function, value);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    NEEDS_CONTEXT;
    CUresult status = hooks.occupancy(device, function, threads, shared_bytes, 1, blocks);
    *blocks /= hooks.property("multiprocessors");
    return status;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* c) {
    NEEDS_CONTEXT;
    if (c->numAttrs || c->gridDimY * c->gridDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
    int threads = c->blockDimX * c->blockDimY * c->blockDimZ;
    return hooks.occupancy(device, function, threads, c->sharedMemBytes, c->gridDimX, clusters);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    NEEDS_CONTEXT;
    if (extra) return CUDA_ERROR_NOT_SUPPORTED;
    unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
    return hooks.launch ? hooks.launch(device, function, sizes, stream, parameters) : CUDA_SUCCESS;
}

}  // extern "C"
