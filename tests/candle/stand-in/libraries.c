// Stands in for cuBLAS and cuRAND. candle opens both with its device, but loading tensors computes
// nothing, so only their handles are made. Any real work ends the program.
#include <stdio.h>
#include <stdlib.h>

static char handle;

int cublasCreate_v2(void **out) { *out = &handle; return 0; }
int cublasSetStream_v2(void *blas, void *stream) { return 0; }
int cublasDestroy_v2(void *blas) { return 0; }

int curandCreateGenerator(void **out, int kind) { *out = &handle; return 0; }
int curandSetStream(void *generator, void *stream) { return 0; }
int curandSetPseudoRandomGeneratorSeed(void *generator, unsigned long long seed) { return 0; }
int curandDestroyGenerator(void *generator) { return 0; }

#define MISSING(name) \
    void name(void) { fputs(#name " needs NVIDIA's library and a GPU\n", stderr); abort(); }

MISSING(cublasGemmStridedBatchedEx)
MISSING(cublasDgemmStridedBatched)
// The simulator lacks these two of the driver.
MISSING(cuModuleLoad)
MISSING(cuMemcpyPeerAsync)
