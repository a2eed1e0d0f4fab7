// A CUDA driver of host memory, with only the calls that we make. The real Python bindings load it, so their
// handling of our arguments is tested without a GPU. Work runs at once, unless a graph is being captured.
#include <cstdlib>
#include <dlfcn.h>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels.cpp"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500, UNKNOWN = 999 };
using Graph = std::vector<std::function<void()>>;
static thread_local Graph* capturing;
static thread_local int depth;
static std::map<const char*, size_t> pinned;
static std::vector<std::string> downloads;

static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

// Set from Python, through ctypes.
extern "C" {
int megabytes = 64;
int sticky_error;  // what every call gives once the context is dead
int idle;          // queued work is dropped
int recording;     // downloads are kept
int replayed = -1; // from 0: the kept download that the next one gives
}

static int in_context() { return depth ? sticky_error : INVALID_CONTEXT; }
static int handle(void** out) { *out = new int; return in_context(); }

static int queue(std::function<void()> work) {
    if (in_context() || idle) return in_context();
    if (capturing) capturing->push_back(work); else work();
    return SUCCESS;
}

// A real driver has the calling thread copy pageable memory through a pinned buffer of its own.
static void stage_unless_pinned(const char* from, size_t size) {
    static thread_local std::string staging;
    auto after = pinned.upper_bound(from);
    if (after != pinned.begin() && from < std::prev(after)->first + std::prev(after)->second) return;
    for (size_t at = 0; at < size; at += 1 << 20) staging.assign(from + at, std::min<size_t>(size - at, 1 << 20));
}

extern "C" {
int cuInit(unsigned) { return SUCCESS; }
int cuGetExportTable(const void**, const void*) { return NOT_FOUND; }  // NVRTC asks, for its cache
int cuDriverGetVersion(int* version) { *version = setting("HOST_CUDA_VERSION", 13000); return SUCCESS; }
int cuDeviceGetCount(int* count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { strncpy(name, "Host memory", size); return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    int capability = setting("HOST_CAPABILITY", 86);
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
    return SUCCESS;
}
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &pinned; return SUCCESS; }
int cuCtxPushCurrent(void* context) { ++depth; return context == &pinned ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent(void** context) { *context = &pinned; return depth-- ? SUCCESS : INVALID_CONTEXT; }
int cuMemGetInfo(size_t* free, size_t* total) { *total = 2 * (*free = size_t(megabytes) << 20); return in_context(); }
int cuMemAlloc(void** address, size_t size) {
    return size > size_t(megabytes) << 20 ? OUT_OF_MEMORY : (*address = calloc(size, 1), in_context());
}
int cuMemFree(void* address) { free(address); return in_context(); }
int cuMemHostAlloc(char** address, size_t size, unsigned) { pinned[*address = (char*)malloc(size)] = size; return in_context(); }
int cuMemFreeHost(char* address) { pinned.erase(address); return cuMemFree(address); }
int cuStreamCreate(void** stream, unsigned) { return handle(stream); }
int cuEventCreate(void** event, unsigned) { return handle(event); }
int cuEventRecord(void*, void*) { return in_context(); }
int cuEventSynchronize(void*) { return in_context(); }
int cuStreamWaitEvent(void*, void*, unsigned) { return in_context(); }
int cuStreamSynchronize(void*) { return in_context(); }
int cuMemcpyDtoDAsync(void* to, const void* from, size_t size, void*) { return queue([=] { memcpy(to, from, size); }); }

int cuMemcpyHtoDAsync(void* to, const char* from, size_t size, void* stream) {
    if (idle) stage_unless_pinned(from, size);
    return cuMemcpyDtoDAsync(to, from, size, stream);
}

int cuMemcpyDtoHAsync(void* to, const char* from, size_t size, void* stream) {
    if (recording) downloads.emplace_back(from, size);
    if (replayed < 0) return cuMemcpyDtoDAsync(to, from, size, stream);
    if (size_t(replayed) >= downloads.size() || downloads[replayed].size() != size) return UNKNOWN;
    memcpy(to, downloads[replayed++].data(), size);
    return in_context();
}

void forget_downloads() { downloads.clear(); }

int cuModuleLoadData(void** module, const void* image) { return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : handle(module); }
int cuModuleGetFunction(void** function, void*, const char* name) { *function = strdup(name); return in_context(); }

int cuLaunchKernel(const char* name, unsigned across, unsigned down, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void*, void** arguments, void** extra) {
    if (!idle) run_kernel(name, across, down, threads, arguments, arguments ? nullptr : (char*)extra[1]);
    return in_context();
}

int cuStreamBeginCapture(void*, int) { capturing = new Graph; return in_context(); }
int cuStreamEndCapture(void*, Graph** graph) { *graph = std::exchange(capturing, nullptr); return in_context(); }
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { *executable = new Graph(*graph); return in_context(); }
int cuGraphDestroy(Graph* graph) { delete graph; return in_context(); }
int cuGraphLaunch(Graph* graph, void*) { for (auto& work : *graph) work(); return in_context(); }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* found) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name);
    if (found) *found = !*function;
    return *function ? SUCCESS : NOT_FOUND;
}
}
