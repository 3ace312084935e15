/* host CACHE FRAMES FAILING A B: loads two plug-ins, runs them on two threads, unloads them, and
 * does it all again. It prints how many injected failures each has reported. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#define dlopen(path, flags) LoadLibraryA(path)
#define dlsym GetProcAddress
#define dlclose FreeLibrary
#else
#include <dlfcn.h>
#endif

typedef struct {
    int (*work)(cl_context, cl_device_id, const char *, int, int);
    cl_context context;
    cl_device_id device;
    char **words;
    int failing, errors;
} job;

static void *run(void *given)
{
    job *j = given;
    j->errors = j->work(j->context, j->device, j->words[1], atoi(j->words[2]), j->failing);
    return NULL;
}

int main(int argc, char **argv)
{
    cl_platform_id platform;
    cl_device_id device;
    if (argc != 6 || clGetPlatformIDs(1, &platform, NULL)
        || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL))
        return puts("There is no device."), 2;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    for (int round = 0; round < 2; round++) {
        void *plugins[2];
        pthread_t threads[2];
        job jobs[2];
        for (int i = 0; i < 2; i++) {
            /* With RTLD_GLOBAL, the second would get any symbol that the first exports. */
            if ((plugins[i] = dlopen(argv[4 + i], RTLD_NOW | RTLD_GLOBAL)) == NULL)
                return puts("A plug-in did not load."), 2;
            jobs[i] = (job){NULL, context, device, argv, round && !i && atoi(argv[3]), 0};
            *(void **)&jobs[i].work = (void *)(size_t)dlsym(plugins[i], "work");
            pthread_create(threads + i, NULL, run, jobs + i);
        }
        for (int i = 0; i < 2; i++)
            pthread_join(threads[i], NULL);
        for (int i = 0; i < 2; i++) {
            printf("%d\n", jobs[i].errors);
            dlclose(plugins[i]);
        }
    }
    clReleaseContext(context);
    return 0;
}
