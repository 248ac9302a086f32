// A C program on the CUDA runtime. Each line is a name, a time in seconds or `-`, and a result.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define GIB ((size_t)1 << 30)
#define CHECK(call)                                     \
    do {                                                \
        int status = (call);                            \
        if (status != 0) {                              \
            printf("%s\t-\tstatus %d\n", #call, status); \
            exit(1);                                    \
        }                                               \
    } while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void pin(void) {
    void *memory;
    unsigned flags;
    double start = now();
    CHECK(cudaMallocHost(&memory, 4 * GIB));
    double seconds = now() - start;
    CHECK(cudaHostGetFlags(&flags, memory));
    printf("cudaMallocHost 4 GiB\t%g\tflags %u\n", seconds, flags);
    CHECK(cudaFreeHost(memory));
}

// The median time of a copy and the wait for it. A first sample warms up, and is left out.
static double copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    enum { SAMPLES = 5 };
    double times[1 + SAMPLES];
    int repeats = bytes <= 1 << 20 ? 100 : bytes <= 16 << 20 ? 5 : 1;
    for (int sample = 0; sample <= SAMPLES; sample++) {
        double start = now();
        for (int i = 0; i < repeats; i++) {
            CHECK(cudaMemcpy(to, from, bytes, kind));
            CHECK(cudaStreamSynchronize(0));
        }
        times[sample] = (now() - start) / repeats;
    }
    qsort(times + 1, SAMPLES, sizeof *times, ascending);
    return times[1 + SAMPLES / 2];
}

static void there_and_back(const char *name, char *host, char *back, void *gpu, size_t bytes, int infer) {
    static unsigned seed;
    seed++;
    for (size_t at = 0; at < bytes; at += 61) host[at] = (char)(at / 61 * seed + seed);
    double up = copy(gpu, host, bytes, infer ? cudaMemcpyDefault : cudaMemcpyHostToDevice);
    double down = copy(back, gpu, bytes, infer ? cudaMemcpyDefault : cudaMemcpyDeviceToHost);
    const char *result = memcmp(host, back, bytes) == 0 ? "same bytes" : "WRONG bytes";
    printf("%s %zu up\t%g\t%s\n%s %zu down\t%g\t%s\n", name, bytes, up, result, name, bytes, down, result);
}

// With an argument, it makes only the copies of that many MiB of pageable memory.
int main(int count, char **arguments) {
    size_t largest = count > 1 ? (size_t)atoi(arguments[1]) << 20 : GIB;
    char *host = calloc(2, largest), *pinned;
    void *gpu;
    CHECK(cudaMalloc(&gpu, largest));
    memset(host, 1, 2 * largest);
    there_and_back("pageable", host, host + largest, gpu, largest, 0);
    if (count > 1) return 0;
    there_and_back("inferred", host, host + GIB, gpu, GIB, 1);
    CHECK(cudaMallocHost((void **)&pinned, 2 * GIB));
    there_and_back("pinned", pinned, pinned + GIB, gpu, GIB, 0);
    const size_t sizes[] = {64, 4 << 10, 256 << 10, 1 << 20, 2 << 20, 4 << 20, 16 << 20};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        there_and_back("pageable", host, host + GIB, gpu, sizes[i], 0);
        there_and_back("pinned", pinned, pinned + GIB, gpu, sizes[i], 0);
    }
    there_and_back("inferred pinned", pinned, pinned + GIB, gpu, 64, 1);
    CHECK(cudaFreeHost(pinned));
    pin();
    return 0;
}
