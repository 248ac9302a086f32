// Pins and copies while a library is being loaded, as a C++ extension with a global buffer does. The
// loader is locked meanwhile, so a thread that needs it then cannot be waited for.
//
// With -DLIBRARY it is that library, linked to the driver. Without, it is the program that loads it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef LIBRARY
#include <cuda.h>
#include <pthread.h>

static const size_t BYTES = 8 << 20;

int round_trip(void) {
    CUcontext context;
    CUdeviceptr gpu;
    void *pinned;
    char *host = memset(malloc(BYTES), 7, BYTES);
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
           cuMemAllocHost(&pinned, BYTES) || cuMemAlloc(&gpu, BYTES) || cuMemcpyHtoD(gpu, host, BYTES) ||
           cuMemcpyDtoH(pinned, gpu, BYTES) || memcmp(pinned, host, BYTES) || cuMemFreeHost(pinned);
}

static void *on_a_thread(void *failed) { return round_trip() ? failed : NULL; }

__attribute__((constructor)) static void at_load(void) {
    pthread_t thread;
    void *failed;
    if (pthread_create(&thread, NULL, on_a_thread, "failed") || pthread_join(thread, &failed) || failed) exit(1);
    if (round_trip() || cuDevicePrimaryCtxReset(0)) exit(1);
}
#else
int main(int count, char **arguments) {
    void *library = dlopen(arguments[count - 1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    return ((int (*)(void))dlsym(library, "round_trip"))();
}
#endif
