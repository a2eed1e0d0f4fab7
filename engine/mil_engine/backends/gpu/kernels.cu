// No kernel uses shared memory or barriers, so the tests can run this same source on the host.

// Pillow's fixed point: weights have 22 fractional bits, and each pass rounds to 8 bits.
#define FRACTION_BITS 22
#define HALF (1 << (FRACTION_BITS - 1))

__device__ inline int to_byte(int sum) {
    int value = sum >> FRACTION_BITS;
    return value < 0 ? 0 : (value > 255 ? 255 : value);
}

__device__ inline int bend(const unsigned char* value, int stride) {
    int curvature = value[stride] + value[-stride] - 2 * value[0];
    return curvature < 0 ? -curvature : curvature;
}

// Cuts patches out of decoded tiles and resamples them, to the same bytes as Pillow's two passes.
// One thread makes one output pixel; blockIdx.y is the patch.
extern "C" __global__ void gather_patches(
    unsigned char* out,          // [patches, size, size, 3]
    const unsigned char* tiles,  // [slots, tile_height, tile_width, 3]
    const int* places,           // [patches, 2 + rows * columns]: x and y within the first tile, then each tile's slot
    const int* filter,           // [size, 2 + taps]: the first source pixel, how many, then their weights
    const unsigned char* curves, // [3, 256]: what each value of each colour becomes
    int size, int taps, int tile_width, int tile_height, int columns, int rows
) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= size * size) return;
    const int* place = places + (long long)blockIdx.y * (2 + rows * columns);
    const int* across = filter + (pixel % size) * (2 + taps);
    const int* down = filter + (pixel / size) * (2 + taps);
    int first_column = (place[0] + across[0]) / tile_width, first_x = (place[0] + across[0]) % tile_width;
    int row = (place[1] + down[0]) / tile_height, y = (place[1] + down[0]) % tile_height;

    int total[3] = {HALF, HALF, HALF};
    for (int j = 0; j < down[1]; ++j, ++y) {
        if (y == tile_height) y = 0, ++row;
        int line[3] = {HALF, HALF, HALF};
        for (int i = 0, column = first_column, x = first_x; i < across[1]; ++i, ++x) {
            if (x == tile_width) x = 0, ++column;
            long long slot = place[2 + row * columns + column];
            const unsigned char* source = tiles + ((slot * tile_height + y) * tile_width + x) * 3;
            for (int c = 0; c < 3; ++c) line[c] += source[c] * across[2 + i];
        }
        for (int c = 0; c < 3; ++c) total[c] += to_byte(line[c]) * down[2 + j];
    }
    unsigned char* target = out + ((long long)blockIdx.y * size * size + pixel) * 3;
    for (int c = 0; c < 3; ++c) target[c] = curves[c * 256 + to_byte(total[c])];
}

// Partial sums of each feature over the patches; blockIdx.y takes every gridDim.y-th patch.
extern "C" __global__ void sum_features(
    float* out,             // [gridDim.y, width]
    const float* features,  // [patches, width]
    int patches, int width
) {
    int feature = blockIdx.x * blockDim.x + threadIdx.x;
    if (feature >= width) return;
    float sum = 0;
    for (long long patch = blockIdx.y; patch < patches; patch += gridDim.y) sum += features[patch * width + feature];
    out[blockIdx.y * width + feature] = sum;
}

// The whole numbers of patching/texture.py's tally_blocks. One thread takes one block; blockIdx.y is the patch.
extern "C" __global__ void tally_blocks(
    float* out,                    // [patches, blocks * blocks, 8]
    const unsigned char* patches,  // [patches, size, size, 3]
    int size, int blocks, int fine_step, int broad_step
) {
    const unsigned char* picture = patches + (long long)blockIdx.y * size * size * 3;
    float* row = out + (long long)blockIdx.y * 8 * blocks * blocks;
    int side = size / blocks, top = threadIdx.x / blocks * side, left = threadIdx.x % blocks * side;
    int tallies[8] = {0, 0, 0, 0, 0, 0, 0, 0};
    for (int y = top; y < top + side; ++y) {
        for (int x = left; x < left + side; ++x) {
            int at = (y * size + x) * 3;
            for (int c = 0; c < 3; ++c) {
                int value = picture[at + c];
                tallies[c] += value;
                if (value > tallies[3 + c]) tallies[3 + c] = value;
            }
            for (int broad = 0; broad < 2; ++broad) {
                int step = broad ? broad_step : fine_step;
                if (y >= step && y < size - step) tallies[6 + broad] += bend(picture + at + 1, 3 * step * size);
                if (x >= step && x < size - step) tallies[6 + broad] += bend(picture + at + 1, 3 * step);
            }
        }
    }
    for (int each = 0; each < 8; ++each) row[8 * threadIdx.x + each] = tallies[each];
}

// table[rows[n]] for each n. blockIdx.y takes every gridDim.y-th n.
extern "C" __global__ void take_rows(
    float* out,  // [count, width]
    const float* table,
    const int* rows,  // [count]
    int count, int width
) {
    int feature = blockIdx.x * blockDim.x + threadIdx.x;
    if (feature >= width) return;
    for (long long n = blockIdx.y; n < count; n += gridDim.y)
        out[n * width + feature] = table[(long long)rows[n] * width + feature];
}
