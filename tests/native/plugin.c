/* A plug-in around a model called `net`, which takes grey frames and gives SIGN * pixel + BIAS. */
#define CL_TARGET_OPENCL_VERSION 120
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define REQUIRE(condition)                                                                  \
    ((condition) ? (void)0                                                                  \
                 : (fprintf(stderr, "plugin.c:%d: %s\n%s\n", __LINE__, #condition, clb_message(p)), \
                    exit(1)))

#ifndef _WIN32
__attribute__((visibility("hidden")))
#endif
int watched_references, watched_calls_left;

static int below(unsigned *seed, int limit)
{
    *seed = *seed * 1664525u + 1013904223u;
    return (int)((*seed >> 8) % (unsigned)limit);
}

/* Runs a random frame, in buffers with no byte to spare. Returns the runtime's error. */
static int run_frame(clb_pipeline *p, cl_context context, cl_command_queue queue, unsigned *seed)
{
    clb_frame frame, image;
    memset(&frame, 0, sizeof frame);
    memset(&image, 0, sizeof image);
    frame.width = 1 + below(seed, 50);
    frame.height = 1 + below(seed, 50);
    frame.bottom_up = below(seed, 2);
    const size_t width = (size_t)frame.width, height = (size_t)frame.height;
    const size_t pitch = width + (size_t)below(seed, 9), offset = (size_t)below(seed, 9);
    const size_t size = offset + (height - 1) * pitch + width;
    unsigned char *pixels = malloc(size), *result = malloc(width * height);
    for (size_t i = 0; i < size; i++)
        pixels[i] = (unsigned char)below(seed, 256);
    cl_mem in = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size, pixels, NULL);
    cl_mem out = clCreateBuffer(context, CL_MEM_WRITE_ONLY, width * height, NULL, NULL);
    frame.planes[0] = (clb_plane){in, offset + 1, pitch};
    REQUIRE(clb_bind_frame(p, "frame", &frame) == CLB_ERROR_ARGUMENT);
    frame.planes[0].offset = offset;
    image.planes[0].memory = out;

    int error = clb_result_size(p, &frame, &image.width, &image.height);
    error = error ? error : clb_bind_frame(p, "frame", &frame);
    error = error ? error : clb_bind_frame(p, "image", &image);
    error = error ? error : clb_enqueue(p, queue, 0, NULL, NULL);
    REQUIRE(!clEnqueueReadBuffer(queue, out, CL_TRUE, 0, width * height, result, 0, NULL, NULL));
    for (size_t i = 0; i < width * height && !error; i++) {
        const size_t row = frame.bottom_up ? height - 1 - i / width : i / width;
        REQUIRE(result[i] == SIGN * pixels[offset + row * pitch + i % width] + BIAS);
    }

    /* A description with one random field is either refused or safe to run. */
    int *fields[] = {&frame.width, &frame.height, &frame.orientation, &frame.roi.x, &frame.roi.width};
    const int wild[] = {-2147483647 - 1, -1, 0, 3, 8, 40000, 2147483647};
    int *field = fields[below(seed, 5)];
    *field = wild[below(seed, 7)];
    if (!watched_calls_left && !error && !clb_bind_frame(p, "frame", &frame))
        clb_enqueue(p, queue, 0, NULL, NULL);
    clReleaseMemObject(in);
    clReleaseMemObject(out);
    free(pixels);
    free(result);
    return error;
}

/* Loads, runs and releases. With `failing`, it does so once more for each call that can fail. */
#ifdef _WIN32
__declspec(dllexport)
#endif
int work(cl_context context, cl_device_id device, const char *cache, int frames, int failing)
{
    const clb_options options = {cache, 0};
    clb_pipeline *p = NULL;
    unsigned seed = 1;
    int errors = 0;
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    char *weights = malloc(net.weights_size);
    FILE *file = fopen(WEIGHTS, "rb");
    REQUIRE(file && fread(weights, net.weights_size, 1, file) && !fclose(file));
    for (int call = 0, is_over = 0; !is_over; call++) {
        watched_calls_left = call;
        int error = clb_load(queue, &net, weights, net.weights_size, &options, &p);
        for (int i = 0; !error && i < (call ? 1 : frames); i++) {
            seed = call ? 5 : seed;
            if ((error = run_frame(p, context, queue, &seed)) != 0)
                REQUIRE(!run_frame(p, context, queue, &seed)); /* It is still usable. */
        }
        REQUIRE(!error || (call && *clb_message(p)));
        errors += error != 0;
        is_over = !failing || watched_calls_left;
        clb_release(p);
        p = NULL;
        REQUIRE(watched_references == 0 && !clFinish(queue));
    }
    free(weights);
    clReleaseCommandQueue(queue);
    return errors;
}
