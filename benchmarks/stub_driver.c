// A libcuda.so.1 that runs nothing. It accepts any module, and passes each launch to a callback.
//
// Like the real driver, it keeps a context stack for each thread, and a module belongs to one context.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

typedef void (*LaunchCallback)(uintptr_t function, const unsigned* grid_and_block, unsigned shared, uintptr_t stream,
                         void** parameters);
static LaunchCallback callback;

// A module, or a function in one.
typedef struct {
  CUcontext context;
  const char *path, *name;
} Handle;

static _Thread_local CUcontext contexts[16];
static _Thread_local int context_depth;
static _Thread_local CUstreamCaptureMode capture_mode;
int load_status, launch_status, is_capturing;  // set by tests

static void* create_handle(const char* path, const char* name) {
  Handle* handle = malloc(sizeof(Handle));
  *handle = (Handle){contexts[context_depth], strdup(path), strdup(name)};
  return handle;
}

void set_launch_callback(LaunchCallback function) { callback = function; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters, void** extra) {
  const unsigned shape[] = {launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX};
  if (callback) callback((uintptr_t)function, shape, launch->sharedMemBytes, (uintptr_t)launch->hStream, parameters);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** parameters,
                        void** extra) {
  if (contexts[context_depth] != ((Handle*)function)->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!grid_x || block_y != 1 || block_z != 1 || extra) return CUDA_ERROR_INVALID_VALUE;
  const CUlaunchConfig launch = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream};
  return launch_status ? launch_status : cuLaunchKernelEx(&launch, function, parameters, extra);
}

CUresult cuModuleLoad(CUmodule* out, const char* path) {
  if (!contexts[context_depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (is_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return *out = create_handle(path, ""), load_status;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const CUstreamCaptureMode previous = capture_mode;
  return capture_mode = *mode, *mode = previous, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return contexts[context_depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts[++context_depth] = context, CUDA_SUCCESS; }

// NVRTC requests a private table for the driver's compilation cache, and works without it.
CUresult cuGetExportTable(const void** out, const CUuuid* id) { return *out = NULL, CUDA_ERROR_NOT_SUPPORTED; }

// cuda-bindings finds every other function through this one.
CUresult cuGetProcAddress(const char* name, void** out, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char versioned_name[128];
  snprintf(versioned_name, sizeof versioned_name, "%s_v2", name);
  if (!(*out = dlsym(library, name))) *out = dlsym(library, versioned_name);
  return CUDA_SUCCESS;
}

#define STUB_WITH_OUTPUT(name, value, ...) \
  CUresult name(__VA_ARGS__) { return *out = (value), CUDA_SUCCESS; }

STUB_WITH_OUTPUT(cuCtxGetCurrent, contexts[context_depth], CUcontext* out)
STUB_WITH_OUTPUT(cuCtxPopCurrent, contexts[context_depth--], CUcontext* out)
STUB_WITH_OUTPUT(cuDevicePrimaryCtxRetain, (CUcontext)(uintptr_t)(device + 1), CUcontext* out, CUdevice device)
STUB_WITH_OUTPUT(cuDeviceGet, ordinal, CUdevice* out, int ordinal)
STUB_WITH_OUTPUT(cuDriverGetVersion, 13000, int* out)
STUB_WITH_OUTPUT(cuDeviceGetAttribute, 232448, int* out, CUdevice_attribute attribute, CUdevice device)  // an H100's shared memory
STUB_WITH_OUTPUT(cuModuleLoadData, create_handle("", ""), CUmodule* out, const void* image)
STUB_WITH_OUTPUT(cuModuleGetFunction, create_handle(((Handle*)module)->path, name), CUfunction* out,
       CUmodule module, const char* name)
STUB_WITH_OUTPUT(cuFuncGetAttribute, 1024 * (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK), int* out,
       CUfunction_attribute attribute, CUfunction function)

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return *(CUdeviceptr*)out = pointer, CUDA_SUCCESS;
}

// The callers of these do not use their outputs.
static int return_success(void) { return CUDA_SUCCESS; }
#define STUB(symbol) int ignored_##symbol(void) __asm__(#symbol) __attribute__((alias("return_success")));
STUB(cuCtxGetDevice)
STUB(cuCtxGetLimit)
STUB(cuCtxSetLimit)
STUB(cuFuncSetAttribute)
STUB(cuFuncSetCacheConfig)
STUB(cuGetErrorString)
STUB(cuInit)
STUB(cuModuleUnload)
STUB(cuStreamIsCapturing)
