/* Included before clbridge.c: counts its references, and makes its n-th fallible call fail. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdlib.h>

#ifndef _WIN32
__attribute__((visibility("hidden")))
#endif
extern int watched_references, watched_calls_left;

static inline int fails(void) { return watched_calls_left && !--watched_calls_left; }
static inline void *watch(void *object) { return watched_references += object != NULL, object; }
static inline cl_int counted(cl_int error, int change) { return watched_references += error ? 0 : change, error; }
static inline void *refuse(cl_int *error) { return *error = CL_OUT_OF_HOST_MEMORY, NULL; }

#define malloc(...) (fails() ? NULL : malloc(__VA_ARGS__))
#define calloc(...) (fails() ? NULL : calloc(__VA_ARGS__))
#define clCreateBuffer(a, b, c, d, error) (fails() ? refuse(error) : watch(clCreateBuffer(a, b, c, d, error)))
#define clCreateKernel(a, b, error) (fails() ? refuse(error) : watch(clCreateKernel(a, b, error)))
#define clCreateCommandQueue(a, b, c, error) (fails() ? refuse(error) : watch(clCreateCommandQueue(a, b, c, error)))
#define clCreateProgramWithSource(...) watch(clCreateProgramWithSource(__VA_ARGS__))
#define clCreateProgramWithBinary(...) watch(clCreateProgramWithBinary(__VA_ARGS__))
#define clEnqueueNDRangeKernel(...) (fails() ? CL_OUT_OF_RESOURCES : clEnqueueNDRangeKernel(__VA_ARGS__))
#define clEnqueueMarkerWithWaitList(...) (fails() ? CL_OUT_OF_RESOURCES : counted(clEnqueueMarkerWithWaitList(__VA_ARGS__), 1))
#define clRetainContext(x) counted(clRetainContext(x), 1)
#define clRetainEvent(x) counted(clRetainEvent(x), 1)
#define clRetainMemObject(x) counted(clRetainMemObject(x), 1)
#define clReleaseCommandQueue(x) counted(clReleaseCommandQueue(x), -1)
#define clReleaseContext(x) counted(clReleaseContext(x), -1)
#define clReleaseEvent(x) counted(clReleaseEvent(x), -1)
#define clReleaseKernel(x) counted(clReleaseKernel(x), -1)
#define clReleaseMemObject(x) counted(clReleaseMemObject(x), -1)
#define clReleaseProgram(x) counted(clReleaseProgram(x), -1)
