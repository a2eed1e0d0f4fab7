// Runs the product's kernels on the host, one thread after another.
// KERNELS is the path of kernels.cu, and RUN_EACH is RUN(name) for each kernel in it.
#include <cstring>
#include <utility>

#define __global__
#define __device__
static thread_local struct { unsigned x, y; } blockIdx, blockDim, threadIdx, gridDim;
#include KERNELS

template <class... Types, size_t... At>
static void call(void (*kernel)(Types...), void** arguments, std::index_sequence<At...>) {
    kernel(*static_cast<Types*>(arguments[At])...);
}

// pycuda sends one packed buffer. Our kernels take their pointers first, so it has no padding.
template <class... Types>
static void run_grid(void (*kernel)(Types...), void** arguments, char* packed) {
    void* unpacked[sizeof...(Types)];
    if (size_t at = 0; packed) ((unpacked[at++] = packed, packed += sizeof(Types)), ...);
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
                call(kernel, packed ? unpacked : arguments, std::index_sequence_for<Types...>{});
}

extern "C" void run_kernel(const char* name, unsigned across, unsigned down, unsigned threads, void** arguments, char* packed) {
    gridDim = {across, down};
    blockDim = {threads, 1};
#define RUN(kernel) if (!strcmp(name, #kernel)) run_grid(kernel, arguments, packed);
    RUN_EACH
}
