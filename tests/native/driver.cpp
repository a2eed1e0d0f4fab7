// A CUDA driver of host memory, with only the calls that we make. The real Python bindings load it, so their
// handling of our arguments is tested without a GPU. Work runs at once, unless a graph is being captured.
#include <cstdlib>
#include <dlfcn.h>
#include <functional>
#include <string>
#include <vector>

#include "kernels.cpp"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
static const size_t MEMORY = 1 << 26;
using Graph = std::vector<std::function<void()>>;
static Graph* capturing;
static thread_local int depth;

static int queue(std::function<void()> work) {
    if (!depth) return INVALID_CONTEXT;
    if (capturing) capturing->push_back(work); else work();
    return SUCCESS;
}
static int in_context() { return depth ? SUCCESS : INVALID_CONTEXT; }
static int handle(void** out) { *out = new int; return in_context(); }

extern "C" {
int cuInit(unsigned) { return SUCCESS; }
int cuGetExportTable(const void**, const void*) { return NOT_FOUND; }  // NVRTC asks, for its cache
int cuDriverGetVersion(int* version) { *version = 13000; return SUCCESS; }
int cuDeviceGetCount(int* count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { strncpy(name, "Host memory", size); return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 8 : attribute == 76 ? 6 : -1; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &capturing; return SUCCESS; }
int cuCtxPushCurrent(void* context) { ++depth; return context == &capturing ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent(void** context) { *context = &capturing; return depth-- ? SUCCESS : INVALID_CONTEXT; }
int cuMemGetInfo(size_t* free, size_t* total) { *free = MEMORY; *total = 2 * MEMORY; return in_context(); }
int cuMemAlloc(void** address, size_t size) { return size > MEMORY ? OUT_OF_MEMORY : (*address = calloc(size, 1), in_context()); }
int cuMemFree(void* address) { free(address); return in_context(); }
int cuMemHostAlloc(void** address, size_t size, unsigned) { *address = malloc(size); return in_context(); }
int cuMemFreeHost(void* address) { return cuMemFree(address); }
int cuStreamCreate(void** stream, unsigned) { return handle(stream); }
int cuEventCreate(void** event, unsigned) { return handle(event); }
int cuEventRecord(void*, void*) { return in_context(); }
int cuEventSynchronize(void*) { return in_context(); }
int cuStreamWaitEvent(void*, void*, unsigned) { return in_context(); }
int cuStreamSynchronize(void*) { return in_context(); }
int cuMemcpyDtoDAsync(void* to, const void* from, size_t size, void*) { return queue([=] { memcpy(to, from, size); }); }
int cuMemcpyHtoDAsync(void* to, const void* from, size_t size, void* stream) { return cuMemcpyDtoDAsync(to, from, size, stream); }
int cuMemcpyDtoHAsync(void* to, const void* from, size_t size, void* stream) { return cuMemcpyDtoDAsync(to, from, size, stream); }
int cuModuleLoadData(void** module, const void* image) { return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : handle(module); }
int cuModuleGetFunction(void** function, void*, const char* name) { *function = strdup(name); return in_context(); }

int cuLaunchKernel(const char* name, unsigned across, unsigned down, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void*, void** arguments, void** extra) {
    void* unpacked[10];
    if (!arguments) {  // one packed buffer, as pycuda sends: our kernels take their pointers first, then ints
        int pointers = strcmp(name, "gather_patches") ? 2 : 4;
        for (int at = 0; at < 10; ++at) unpacked[at] = (char*)extra[1] + 4 * (at + std::min(at, pointers));
    }
    run_kernel(name, across, down, threads, arguments ? arguments : unpacked);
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
