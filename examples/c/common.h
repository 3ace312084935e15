/* What both examples need: ending on an error, loading a model, and printing its detections. */
#include <stdio.h>
#include <stdlib.h>

#include "clbridge.h"

static void stop(const char *what, const char *why)
{
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check_cl(cl_int error)
{
    if (error) {
        fprintf(stderr, "OpenCL error %d\n", (int)error);
        exit(1);
    }
}

static void check(clb_pipeline *pipeline, int error)
{
    if (error)
        stop("clbridge", clb_message(pipeline));
}

static void *read_file(const char *path, size_t *size)
{
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END))
        stop(path, "it cannot be opened");
    *size = (size_t)ftell(file);
    void *content = malloc(*size);
    rewind(file);
    if (!content || fread(content, 1, *size, file) != *size)
        stop(path, "it cannot be read");
    fclose(file);
    return content;
}

/* Set CACHE to a folder, and later starts are much quicker. */
static clb_pipeline *load(cl_command_queue queue, const clb_model *model)
{
    const clb_options options = {getenv("CACHE"), 0};
    clb_pipeline *pipeline;
    size_t size;
    void *weights = read_file(WEIGHTS, &size);
    const int error = clb_load(queue, model, weights, size, &options, &pipeline);
    check(pipeline, error);
    free(weights);
    return pipeline;
}

/* Gives each of the model's tensors a buffer. The array has the order of the slots. */
static cl_mem *bind_tensors(cl_context context, const clb_model *model, clb_pipeline *pipeline,
                            cl_mem_flags flags)
{
    cl_mem *buffers = calloc((size_t)model->slot_count, sizeof *buffers);
    for (int i = 0; i < model->slot_count; i++) {
        const clb_slot *slot = model->slots + i;
        cl_int error;
        if (slot->planes)
            continue;
        buffers[i] = clCreateBuffer(context, flags, slot->size, NULL, &error);
        check_cl(error);
        check(pipeline, clb_bind(pipeline, slot->name, buffers[i], 0));
    }
    return buffers;
}

static void release(const clb_model *model, clb_pipeline *pipeline, cl_mem *buffers)
{
    clb_release(pipeline);
    for (int i = 0; i < model->slot_count; i++)
        if (buffers[i])
            clReleaseMemObject(buffers[i]);
    free(buffers);
}

static void *read_result(cl_command_queue queue, const clb_model *model, const cl_mem *buffers,
                         const char *name)
{
    const clb_slot *slot = clb_find(model, name);
    void *values = malloc(slot->size);
    check_cl(clEnqueueReadBuffer(queue, buffers[slot - model->slots], CL_TRUE, 0, slot->size, values,
                                 0, NULL, NULL));
    return values;
}

static void print_detections(cl_command_queue queue, const clb_model *model, const cl_mem *buffers,
                             int frame)
{
    cl_int *count = read_result(queue, model, buffers, "count");
    cl_int *classes = read_result(queue, model, buffers, "classes");
    float *scores = read_result(queue, model, buffers, "scores");
    float *boxes = read_result(queue, model, buffers, "boxes");
    for (int i = 0; i < *count; i++) {
        const char *label = clb_label(model, classes[i]);
        const float *box = boxes + 4 * i;
        printf("frame %d: class %d, score %.3f, box %.1f %.1f %.1f %.1f %s\n", frame,
               (int)classes[i], scores[i], box[0], box[1], box[2], box[3], label ? label : "");
    }
    free(count);
    free(classes);
    free(scores);
    free(boxes);
}
