// Runs the product's kernels on the host, one thread after another. KERNELS is the path of kernels.cu.
#include <cstring>
#include <utility>

#define __global__
#define __device__
static struct { unsigned x, y; } blockIdx, blockDim, threadIdx, gridDim;
#include KERNELS

template <class... Types, size_t... At>
static void call(void (*kernel)(Types...), void** arguments, std::index_sequence<At...>) {
    kernel(*static_cast<Types*>(arguments[At])...);
}

template <class... Types>
static void run_grid(void (*kernel)(Types...), void** arguments) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
                call(kernel, arguments, std::index_sequence_for<Types...>{});
}

extern "C" void run_kernel(const char* name, unsigned across, unsigned down, unsigned threads, void** arguments) {
    gridDim = {across, down};
    blockDim = {threads, 1};
    if (!strcmp(name, "gather_patches")) run_grid(gather_patches, arguments);
    else run_grid(sum_features, arguments);
}
