/* Builds, binds and replays the plans that `clbridge compile` has written. It knows nothing of
 * models or pictures.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifndef CL_USE_DEPRECATED_OPENCL_1_2_APIS
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#endif
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS
#endif
#define CLB_TABLES
#include "clbridge.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#endif

#if CLB_VERSION != 0x00000000
#error "clbridge.c and clbridge.h come from different versions. Run clbridge compile again."
#endif

#define MAX_SIDE 32768
#define MAX_BYTES 0x1p46
#define ALIGNMENT 16

#define TRY(call)            \
    do {                     \
        int error_ = (call); \
        if (error_)          \
            return error_;   \
    } while (0)
#define INFO(query, object, name, variable) query(object, name, sizeof(variable), &(variable), NULL)

enum { UNBOUND, BOUND, TO_BE_ZEROED };

typedef struct {
    cl_mem memory;
    size_t capacity;
} allocation;

/* The rows that a tensor or a plane takes. A tensor is one row. */
typedef struct {
    cl_mem root; /* The image, or the buffer that any sub-buffer is a part of. */
    size_t start, pitch, row_bytes, rows;
    /* The kernels read and write an image through a copy. */
    cl_mem image;
    size_t texels;
    allocation copy;
} region;

struct clb_pipeline {
    const clb_model *model;
    const clb_tables *tables;
    const clb_plan *plan;
    cl_context context;
    cl_device_id device;
    allocation *buffers;
    cl_kernel *kernels; /* Each launch has its own, so that most arguments are set only once. */
    region *regions;
    char *states; /* Of the slots. */
    double *numbers;
    int is_loaded, resets, clears_status;
    cl_event last, report; /* The latest run, and the earliest whose status has not been seen. */
    volatile cl_int status;
    char message[4096];
};

/* ---- Errors ---- */

#if defined(__GNUC__) && !defined(_WIN32)
__attribute__((format(printf, 3, 4)))
#endif
static int fail(clb_pipeline *p, int error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(p->message, sizeof p->message, format, arguments);
    va_end(arguments);
    return error;
}

static int no_memory(clb_pipeline *p)
{
    return fail(p, CLB_ERROR_MEMORY, "The host is out of memory.");
}

static int checked(clb_pipeline *p, cl_int error, const char *action)
{
    if (error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_OUT_OF_HOST_MEMORY
        || error == CL_INVALID_BUFFER_SIZE)
        return fail(p, CLB_ERROR_MEMORY,
                    "There is too little memory for %s (OpenCL error %d). Free some, or use a "
                    "smaller frame or model.", action, (int)error);
    return error ? fail(p, CLB_ERROR_OPENCL, "OpenCL error %d in %s.", (int)error, action) : 0;
}

/* A pipeline that has failed to load keeps its message. */
static int usable(const clb_pipeline *p) { return p && p->is_loaded ? 0 : CLB_ERROR_ARGUMENT; }

/* ---- Numbers and memory ---- */

static size_t size_of(const double *numbers, clb_size size)
{
    return size < 0 ? (size_t)numbers[CLB_NUMBER(size)] : (size_t)size;
}

/* CRC-32 as in zlib, eight bytes at a time. */
static cl_uint checksum(const void *data, size_t size)
{
    const unsigned char *byte = (const unsigned char *)data;
    cl_uint table[8][256], sum = 0xffffffff;
    for (int k = 0; k < 8; k++) {
        for (cl_uint i = 0; i < 256; i++) {
            cl_uint value = k ? table[k - 1][i] : i;
            for (int bit = 0; bit < 8; bit++)
                value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
            table[k][i] = value;
        }
    }
    for (; size >= 8; size -= 8, byte += 8)
        sum = table[7][(sum ^ byte[0]) & 255] ^ table[6][(sum >> 8 ^ byte[1]) & 255]
              ^ table[5][(sum >> 16 ^ byte[2]) & 255] ^ table[4][sum >> 24 ^ byte[3]]
              ^ table[3][byte[4]] ^ table[2][byte[5]] ^ table[1][byte[6]] ^ table[0][byte[7]];
    for (; size; size--)
        sum = sum >> 8 ^ table[0][(sum ^ *byte++) & 255];
    return ~sum;
}

/* Takes over the reference to `memory`. OpenCL frees the old buffer once its commands are done. */
static void replace(allocation *held, cl_mem memory, size_t capacity)
{
    if (held->memory)
        clReleaseMemObject(held->memory);
    held->memory = memory;
    held->capacity = capacity;
}

static int reserve(clb_pipeline *p, allocation *held, size_t size, const void *contents)
{
    const cl_mem_flags flags = contents ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
    cl_int error = 0;
    if (!held->memory || held->capacity < size) {
        cl_mem memory = clCreateBuffer(p->context, flags, size ? size : 1, (void *)contents, &error);
        if (!error)
            replace(held, memory, size);
    }
    return checked(p, error, "a buffer");
}

static void replace_event(cl_event *held, cl_event event)
{
    if (*held)
        clReleaseEvent(*held);
    *held = event;
}

/* ---- Replaying commands ---- */

/* Commands that run one after another, on a queue of either kind. */
typedef struct {
    cl_command_queue queue;
    int in_order;
    cl_uint waits;
    const cl_event *wait_list;
    cl_event last, next;
} chain;

#define AFTER(c) (c)->waits, (c)->wait_list, (c)->in_order ? NULL : &(c)->next

static int chained(clb_pipeline *p, chain *c, cl_int error, const char *action)
{
    TRY(checked(p, error, action));
    if (!c->in_order)
        replace_event(&c->last, c->next);
    c->waits = !c->in_order;
    c->wait_list = c->in_order ? NULL : &c->last;
    return 0;
}

static int fill(clb_pipeline *p, chain *c, int buffer, cl_uchar byte, size_t offset, size_t size)
{
    cl_mem memory = p->buffers[buffer].memory;
    if (!size)
        return 0;
    return chained(p, c, clEnqueueFillBuffer(c->queue, memory, &byte, 1, offset, size, AFTER(c)),
                   "filling a buffer");
}

static cl_int set_argument(clb_pipeline *p, cl_kernel kernel, int index, clb_argument argument)
{
    union { cl_int ints[16]; cl_long longs[16]; cl_float floats[16]; } packed;
    const void *value = &packed;
    size_t size = (size_t)argument.size;
    switch (argument.kind) {
    case CLB_NULL:
        return clSetKernelArg(kernel, (cl_uint)index, sizeof(cl_mem), NULL);
    case CLB_BUFFER:
    case CLB_SLOT:
        size = sizeof(cl_mem);
        value = &p->buffers[argument.value].memory;
        break;
    case CLB_WORDS:
        value = p->tables->words + argument.value;
        break;
    case CLB_INT:
        packed.ints[0] = argument.value;
        break;
    case CLB_LONG:
        packed.longs[0] = argument.value;
        break;
    default:
        for (int i = 0; i < argument.size / (argument.kind == CLB_LONGS ? 8 : 4); i++) {
            const double number = p->numbers[argument.value + i];
            if (argument.kind == CLB_INTS)
                packed.ints[i] = (cl_int)number;
            else if (argument.kind == CLB_LONGS)
                packed.longs[i] = (cl_long)number;
            else
                packed.floats[i] = (cl_float)number;
        }
    }
    return clSetKernelArg(kernel, (cl_uint)index, size, value);
}

/* Sets either the arguments that change from run to run, or the others. */
static int set_arguments(clb_pipeline *p, const clb_command *launch, int changing)
{
    const clb_argument *arguments = p->tables->arguments + launch->source;
    cl_kernel kernel = p->kernels[launch - p->plan->commands];
    for (int i = 0; i < launch->count; i++)
        if ((arguments[i].kind >= CLB_SLOT) == changing)
            TRY(checked(p, set_argument(p, kernel, i, arguments[i]), launch->kernel));
    return 0;
}

static int compare(clb_pipeline *p, chain *c, const clb_command *command, size_t size)
{
    char *both = (char *)malloc(2 * size);
    int error = both ? 0 : no_memory(p);
    for (size_t i = 0; i < 2 && !error; i++) {
        cl_mem memory = p->buffers[i ? command->source : command->target].memory;
        error = checked(p, clEnqueueReadBuffer(c->queue, memory, CL_TRUE, 0, size, both + i * size,
                                               0, NULL, NULL), "a check");
    }
    if (!error && memcmp(both, both + size, size))
        error = fail(p, CLB_ERROR_DEVICE, "The sums of a check are wrong.");
    free(both);
    return error;
}

static int replay(clb_pipeline *p, chain *c, const clb_command *command, const clb_command *end)
{
    for (; command < end; command++) {
        size_t start[3], size[3], group[3];
        for (int i = 0; i < 3; i++) {
            start[i] = size_of(p->numbers, command->start[i]);
            size[i] = size_of(p->numbers, command->size[i]);
            group[i] = (size_t)command->group[i];
        }
        switch (command->kind) {
        case CLB_LAUNCH:
            TRY(set_arguments(p, command, 1));
            TRY(chained(p, c,
                        clEnqueueNDRangeKernel(c->queue, p->kernels[command - p->plan->commands],
                                               (cl_uint)command->rank, start, size, group, AFTER(c)),
                        command->kernel));
            break;
        case CLB_FILL:
            TRY(fill(p, c, command->target, (cl_uchar)command->source, start[0], size[0]));
            break;
        case CLB_COPY:
            TRY(chained(p, c,
                        clEnqueueCopyBuffer(c->queue, p->buffers[command->source].memory,
                                            p->buffers[command->target].memory, start[1], start[0],
                                            size[0], AFTER(c)), "copying a buffer"));
            break;
        case CLB_REPEAT:
            for (size_t round = 0; round < size[0]; round++) {
                p->numbers[command->target] = (double)(start[0] + round * start[1]);
                p->tables->derive(p->numbers);
                TRY(replay(p, c, command + 1, command + 1 + command->count));
            }
            command += command->count;
            break;
        case CLB_FLUSH:
            TRY(checked(p, clFlush(c->queue), "flushing the queue"));
            break;
        default:
            TRY(compare(p, c, command, size[0]));
        }
    }
    return 0;
}

/* ---- Building programs ---- */

/* What loading needs, and then drops. */
typedef struct {
    const char *weights, *cache_folder;
    cl_command_queue queue;
    cl_program *programs;
    char name[256], *extensions;
    cl_uint vendor, driver; /* The second is a checksum of all that a binary depends on. */
    cl_ulong local_memory;
    int exact_division, cache_failed;
} loader;

/* A cached binary follows its size and its checksum. So a file that is damaged, or that is still
 * being written, is simply built again. */
typedef struct {
    cl_uint size, checksum;
} cache_header;

static FILE *open_cached(const loader *l, const clb_program *program, int writing)
{
    char path[4096];
    const int length = snprintf(path, sizeof path, "%s/%s-%08x.bin", l->cache_folder, program->id,
                                (unsigned)l->driver);
    if (length < 0 || length >= (int)sizeof path)
        return NULL;
#ifdef _WIN32
    wchar_t wide[sizeof path];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, sizeof path))
        return NULL;
    return _wfopen(wide, writing ? L"wb" : L"rb");
#else
    return fopen(path, writing ? "wb" : "rb");
#endif
}

static cl_program read_cached(clb_pipeline *p, const loader *l, const clb_program *program,
                              const char *options)
{
    FILE *file = open_cached(l, program, 0);
    cache_header header = {0, 0};
    cl_program built = NULL;
    if (!file)
        return NULL;
    const size_t size = fread(&header, sizeof header, 1, file) ? header.size : 0;
    unsigned char *binary = size && size < 1 << 28 ? (unsigned char *)malloc(size) : NULL;
    if (binary && fread(binary, size, 1, file) && checksum(binary, size) == header.checksum) {
        const unsigned char *binaries = binary;
        built = clCreateProgramWithBinary(p->context, 1, &p->device, &size, &binaries, NULL, NULL);
    }
    if (built && clBuildProgram(built, 1, &p->device, options, NULL, NULL)) {
        clReleaseProgram(built);
        built = NULL;
    }
    free(binary);
    fclose(file);
    return built;
}

static int write_cached(clb_pipeline *p, const loader *l, const clb_program *program,
                        cl_program built)
{
    /* The program has a binary for each device of the context. */
    enum { MOST = 64 };
    cl_device_id devices[MOST] = {0};
    size_t sizes[MOST] = {0}, own = 0;
    unsigned char *binaries[MOST] = {0};
    cl_uint count = 0;
    int is_written = 0;
    if (INFO(clGetProgramInfo, built, CL_PROGRAM_NUM_DEVICES, count) || count > MOST
        || clGetProgramInfo(built, CL_PROGRAM_DEVICES, count * sizeof *devices, devices, NULL)
        || clGetProgramInfo(built, CL_PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL))
        return 0;
    while (own + 1 < count && devices[own] != p->device)
        own++;
    unsigned char *binary = binaries[own] = (unsigned char *)malloc(sizes[own] + 1);
    if (binary
        && !clGetProgramInfo(built, CL_PROGRAM_BINARIES, count * sizeof *binaries, binaries, NULL)) {
        const cache_header header = {(cl_uint)sizes[own], checksum(binary, sizes[own])};
        FILE *file = open_cached(l, program, 1);
        is_written = file && fwrite(&header, sizeof header, 1, file)
                     && fwrite(binary, sizes[own], 1, file);
        if (file && fclose(file))
            is_written = 0;
    }
    free(binary);
    return is_written;
}

static void describe_failure(clb_pipeline *p, const loader *l, const char *file, cl_program built,
                             cl_int error)
{
    size_t size = 0;
    clGetProgramBuildInfo(built, p->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = (char *)calloc(size + 1, 1);
    if (log)
        clGetProgramBuildInfo(built, p->device, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    fail(p, 0, "%s did not build on %s (OpenCL error %d). Update the driver, or report this log:\n"
               "%.2000s", file, l->name, (int)error, log ? log : "");
    free(log);
}

static int build(clb_pipeline *p, loader *l, int index)
{
    const clb_program *program = p->tables->programs + index;
    cl_program *built = l->programs + index;
    char options[2048];
    cl_int error = 0;
    if (*built)
        return 0;
    snprintf(options, sizeof options, "%s %s", program->options,
             p->tables->division[l->exact_division]);
    if (l->cache_folder && (*built = read_cached(p, l, program, options)) != NULL)
        return 0;

    const char **texts = (const char **)malloc((size_t)program->count * sizeof *texts);
    if (!texts)
        return no_memory(p);
    for (int i = 0; i < program->count; i++)
        texts[i] = p->tables->texts[p->tables->order[program->first + i]];
    cl_program made =
        clCreateProgramWithSource(p->context, (cl_uint)program->count, texts, NULL, &error);
    free(texts);
    TRY(checked(p, error, "creating a program"));
    if ((error = clBuildProgram(made, 1, &p->device, options, NULL, NULL)) != 0) {
        describe_failure(p, l, program->file, made, error);
        clReleaseProgram(made);
        return CLB_ERROR_DEVICE;
    }
    *built = made;
    if (l->cache_folder && !write_cached(p, l, program, made))
        l->cache_failed = 1;
    return 0;
}

/* ---- Loading ---- */

static int describe_device(clb_pipeline *p, loader *l)
{
    char driver[4][256] = {{0}};
    cl_device_fp_config floats = 0;
    size_t size = 0;
    cl_int error = INFO(clGetDeviceInfo, p->device, CL_DEVICE_VENDOR_ID, l->vendor);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_LOCAL_MEM_SIZE, l->local_memory);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_SINGLE_FP_CONFIG, floats);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_NAME, l->name);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_NAME, driver[0]);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_VENDOR, driver[1]);
    error |= INFO(clGetDeviceInfo, p->device, CL_DEVICE_VERSION, driver[2]);
    error |= INFO(clGetDeviceInfo, p->device, CL_DRIVER_VERSION, driver[3]);
    error |= clGetDeviceInfo(p->device, CL_DEVICE_EXTENSIONS, 0, NULL, &size);
    if ((l->extensions = (char *)calloc(size + 1, 1)) == NULL)
        return no_memory(p);
    error |= clGetDeviceInfo(p->device, CL_DEVICE_EXTENSIONS, size, l->extensions, NULL);
    l->driver = checksum(driver, sizeof driver);
    l->exact_division = (floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    return error ? fail(p, CLB_ERROR_OPENCL, "The driver does not describe its device.") : 0;
}

static int suits(const clb_plan *plan, const loader *l, int matrix_unit)
{
    return (!plan->matrix_unit || matrix_unit > 0 || (!matrix_unit && plan->proven))
           && (!plan->vendor || plan->vendor == l->vendor) && plan->local_memory <= l->local_memory
           && !strncmp(l->name, plan->name_start, strlen(plan->name_start))
           && strstr(l->extensions, plan->extension);
}

/* Releases the plan's buffers and kernels, or only those that loading has used. */
static void drop_plan(clb_pipeline *p, int wholly)
{
    const clb_plan *plan = p->plan;
    for (int i = 0; p->buffers && i < plan->buffer_count; i++)
        if (wholly || plan->buffers[i].only_for_loading)
            replace(p->buffers + i, NULL, 0);
    for (int i = 0; p->kernels && i < (wholly ? plan->command_count : plan->loading_count); i++) {
        if (p->kernels[i])
            clReleaseKernel(p->kernels[i]);
        p->kernels[i] = NULL;
    }
    if (wholly) {
        free(p->buffers);
        free(p->kernels);
        p->buffers = NULL;
        p->kernels = NULL;
    }
}

static int prepare_launch(clb_pipeline *p, loader *l, int index)
{
    const clb_command *launch = p->plan->commands + index;
    size_t limit = 0, items = 1;
    cl_int error = 0;
    TRY(build(p, l, launch->target));
    p->kernels[index] = clCreateKernel(l->programs[launch->target], launch->kernel, &error);
    TRY(checked(p, error, launch->kernel));
    TRY(checked(p, clGetKernelWorkGroupInfo(p->kernels[index], p->device, CL_KERNEL_WORK_GROUP_SIZE,
                                            sizeof limit, &limit, NULL), launch->kernel));
    for (int i = 0; i < launch->rank; i++)
        items *= (size_t)launch->group[i];
    if (items > limit)
        return fail(p, CLB_ERROR_DEVICE, "On %s, the kernel %s takes only %d work items in a group.",
                    l->name, launch->kernel, (int)limit);
    return set_arguments(p, launch, 0);
}

static int bind_plan(clb_pipeline *p, loader *l)
{
    const clb_plan *plan = p->plan;
    p->buffers = (allocation *)calloc((size_t)plan->buffer_count + 1, sizeof *p->buffers);
    p->kernels = (cl_kernel *)calloc((size_t)plan->command_count + 1, sizeof *p->kernels);
    if (!p->buffers || !p->kernels)
        return no_memory(p);
    for (int i = 0; i < plan->buffer_count; i++) {
        const clb_buffer *b = plan->buffers + i;
        const char *contents = b->kind == CLB_CONSTANT ? l->weights + b->place : NULL;
        if (b->kind != CLB_BOUND && b->size >= 0)
            TRY(reserve(p, p->buffers + i, (size_t)b->size, contents));
    }
    for (int i = 0; i < plan->command_count; i++)
        if (plan->commands[i].kind == CLB_LAUNCH)
            TRY(prepare_launch(p, l, i));
    chain c = {l->queue, 1, 0, NULL, NULL, NULL};
    const int error = replay(p, &c, plan->commands, plan->commands + plan->loading_count);
    const cl_int finished = clFinish(l->queue);
    return error ? error : checked(p, finished, "preparing the weights");
}

/* Takes the first plan that suits the device and binds. */
static int choose_plan(clb_pipeline *p, loader *l, int matrix_unit)
{
    char passed_over[sizeof p->message / 2] = "";
    int error = fail(p, CLB_ERROR_DEVICE, "%s has too little local memory for any plan.", l->name);
    for (int i = 0; i < p->tables->plan_count && error; i++) {
        if (!suits(p->tables->plans + i, l, matrix_unit))
            continue;
        p->plan = p->tables->plans + i;
        error = bind_plan(p, l);
        drop_plan(p, error != 0);
        if (error && p->plan->matrix_unit)
            snprintf(passed_over, sizeof passed_over, "The %s matrix unit is not used. %.1500s ",
                     p->plan->matrix_unit, p->message);
        else if (error && !*passed_over)
            snprintf(passed_over, sizeof passed_over, "A slower plan is used. %.1500s ", p->message);
    }
    TRY(error);
    if (p->plan->matrix_unit)
        *passed_over = 0;
    else if (matrix_unit > 0 && !*passed_over)
        strcpy(passed_over, "This code has no plan for a matrix unit of this device. ");
    return fail(p, 0, "%s%s", passed_over,
                l->cache_failed ? "Programs could not be saved in the cache folder." : "");
}

static int load(clb_pipeline *p, loader *l, cl_command_queue queue, size_t size, int matrix_unit)
{
    const clb_model *model = p->model;
    const clb_tables *t = p->tables = model->tables;
    cl_context context = NULL;
    cl_int error = 0;
    if (!l->weights || size != model->weights_size)
        return fail(p, CLB_ERROR_WEIGHTS,
                    "%s needs %.0f bytes of weights, but got %.0f. Pass the whole .weights file "
                    "that was written with this code.",
                    model->name, (double)model->weights_size, l->weights ? (double)size : 0.0);
    if (checksum(l->weights, size) != t->checksum)
        return fail(p, CLB_ERROR_WEIGHTS,
                    "The weights are damaged, or do not belong to %s. Pass the .weights file that "
                    "was written with this code.", model->name);
    if (!queue || INFO(clGetCommandQueueInfo, queue, CL_QUEUE_CONTEXT, context)
        || INFO(clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE, p->device))
        return fail(p, CLB_ERROR_ARGUMENT, "The queue is not a valid cl_command_queue.");
    TRY(checked(p, clRetainContext(context), "retaining the context"));
    p->context = context;

    l->programs = (cl_program *)calloc((size_t)t->program_count + 1, sizeof *l->programs);
    p->regions = (region *)calloc((size_t)t->bound_buffers + 1, sizeof *p->regions);
    p->states = (char *)calloc((size_t)model->slot_count + 1, 1);
    p->numbers = (double *)calloc((size_t)t->number_count + 1, sizeof *p->numbers);
    if (!l->programs || !p->regions || !p->states || !p->numbers)
        return no_memory(p);
    for (const clb_setting *setting = t->settings; setting->name; setting++)
        p->numbers[setting->number] = setting->initial;
    for (int i = 0; i < model->slot_count; i++)
        p->states[i] = model->slots[i].role == CLB_STATE ? TO_BE_ZEROED : UNBOUND;
    p->clears_status = 1;

    TRY(describe_device(p, l));
    l->queue = clCreateCommandQueue(p->context, p->device, 0, &error);
    TRY(checked(p, error, "creating a queue"));
    return choose_plan(p, l, matrix_unit);
}

int clb_load(cl_command_queue queue, const clb_model *model, const void *weights, size_t size,
             const clb_options *options, clb_pipeline **pipeline)
{
    loader l;
    if (!pipeline)
        return CLB_ERROR_ARGUMENT;
    clb_pipeline *p = *pipeline = (clb_pipeline *)calloc(1, sizeof *p);
    if (!p)
        return CLB_ERROR_MEMORY;
    if ((p->model = model) == NULL)
        return fail(p, CLB_ERROR_ARGUMENT, "The model is NULL. Pass the one that NAME.h declares.");
    memset(&l, 0, sizeof l);
    l.weights = (const char *)weights;
    if (options && options->cache_folder && *options->cache_folder)
        l.cache_folder = options->cache_folder;
    const int error = load(p, &l, queue, size, options ? options->matrix_unit : 0);
    for (int i = 0; l.programs && i < p->tables->program_count; i++)
        if (l.programs[i])
            clReleaseProgram(l.programs[i]);
    if (l.queue)
        clReleaseCommandQueue(l.queue);
    free(l.programs);
    free(l.extensions);
    p->is_loaded = !error;
    return error;
}

void clb_release(clb_pipeline *p)
{
    if (!p)
        return;
    if (p->last && p->plan->status >= 0) /* The driver is still to write to p->status. */
        clWaitForEvents(1, &p->last);
    replace_event(&p->last, NULL);
    replace_event(&p->report, NULL);
    drop_plan(p, 1);
    for (int i = 0; p->regions && i < p->tables->bound_buffers; i++) {
        replace(&p->regions[i].copy, NULL, 0);
        if (p->regions[i].image)
            clReleaseMemObject(p->regions[i].image);
    }
    if (p->context)
        clReleaseContext(p->context);
    free(p->regions);
    free(p->states);
    free(p->numbers);
    free(p);
}

/* ---- Binding ---- */

const clb_slot *clb_find(const clb_model *model, const char *name)
{
    for (int i = 0; model && name && i < model->slot_count; i++)
        if (!strcmp(model->slots[i].name, name))
            return model->slots + i;
    return NULL;
}

static const clb_port *port_of(const clb_pipeline *p, const clb_slot *slot)
{
    return p->tables->ports + (slot - p->model->slots);
}

static void append_name(clb_pipeline *p, const char *name)
{
    const size_t length = strlen(p->message);
    snprintf(p->message + length, sizeof p->message - length, " '%s'", name);
}

/* Finds a slot, and marks it as unbound. */
static int open_slot(clb_pipeline *p, const char *name, int is_frame, const clb_slot **slot)
{
    TRY(usable(p));
    if ((*slot = clb_find(p->model, name)) == NULL) {
        fail(p, 0, "%s has no slot '%.200s'. Its slots are:", p->model->name, name ? name : "");
        for (int i = 0; i < p->model->slot_count; i++)
            append_name(p, p->model->slots[i].name);
        return CLB_ERROR_ARGUMENT;
    }
    p->states[*slot - p->model->slots] = UNBOUND;
    if (((*slot)->planes > 0) != is_frame)
        return fail(p, CLB_ERROR_ARGUMENT, "'%s' is a %s. Bind it with %s.", name,
                    is_frame ? "tensor" : "frame", is_frame ? "clb_bind" : "clb_bind_frame");
    return 0;
}

static int overlap(const region *a, const region *b)
{
    if (a->start > b->start)
        return overlap(b, a);
    const size_t apart = b->start - a->start;
    if (a->root != b->root || !a->row_bytes || !b->row_bytes
        || apart >= (a->rows - 1) * a->pitch + a->row_bytes)
        return 0;
    /* Two planes may lie side by side. */
    return a->pitch != b->pitch || apart % a->pitch < a->row_bytes
           || apart % a->pitch + b->row_bytes > a->pitch;
}

static int type_of(clb_pipeline *p, const char *label, cl_mem memory, cl_mem_object_type *type)
{
    cl_context context = NULL;
    if (!memory || INFO(clGetMemObjectInfo, memory, CL_MEM_CONTEXT, context)
        || INFO(clGetMemObjectInfo, memory, CL_MEM_TYPE, *type))
        return fail(p, CLB_ERROR_ARGUMENT, "The memory of %s is %s.", label,
                    memory ? "not a valid cl_mem" : "NULL");
    if (context != p->context)
        return fail(p, CLB_ERROR_ARGUMENT,
                    "The memory of %s belongs to another context than the pipeline. Create it in "
                    "the context of the queue that clb_load was given.", label);
    return 0;
}

static int hold(clb_pipeline *p, int index, cl_mem buffer, cl_mem image)
{
    region *r = p->regions + index;
    TRY(checked(p, clRetainMemObject(buffer), "retaining a buffer"));
    replace(p->buffers + index, buffer, 0);
    if (image)
        TRY(checked(p, clRetainMemObject(image), "retaining an image"));
    if (r->image)
        clReleaseMemObject(r->image);
    r->image = image;
    return 0;
}

/* The region already has its rows, and its pitch. */
static int bind_buffer(clb_pipeline *p, const char *label, int use, int index, cl_mem memory,
                       size_t offset, size_t alignment)
{
    region *r = p->regions + index;
    cl_mem_flags flags = 0;
    cl_mem parent = NULL;
    size_t size = 0, origin = 0;
    void *host = NULL;
    TRY(checked(p, INFO(clGetMemObjectInfo, memory, CL_MEM_SIZE, size), label));
    TRY(checked(p, INFO(clGetMemObjectInfo, memory, CL_MEM_FLAGS, flags), label));
    TRY(checked(p, INFO(clGetMemObjectInfo, memory, CL_MEM_OFFSET, origin), label));
    TRY(checked(p, INFO(clGetMemObjectInfo, memory, CL_MEM_ASSOCIATED_MEMOBJECT, parent), label));
    r->root = parent ? parent : memory;
    r->start = origin + offset;
    /* Intel's CPU runtime misreports a sub-buffer's own host pointer. */
    if (flags & CL_MEM_USE_HOST_PTR && INFO(clGetMemObjectInfo, r->root, CL_MEM_HOST_PTR, host))
        host = NULL;

    const double stop = (double)offset + (double)(r->rows - 1) * (double)r->pitch + (double)r->row_bytes;
    if (stop > (double)size)
        return fail(p, CLB_ERROR_ARGUMENT,
                    "The buffer of %s is too small: it has %.0f bytes, but %.0f are needed, of "
                    "which %.0f are the offset.", label, (double)size, stop, (double)offset);
    if (((size_t)host + r->start) % alignment)
        return fail(p, CLB_ERROR_ARGUMENT,
                    "The address of %s must be a multiple of %d. Change its offset or its host "
                    "pointer.", label, (int)alignment);
    if ((use & CLB_READ && flags & CL_MEM_WRITE_ONLY) || (use & CLB_WRITTEN && flags & CL_MEM_READ_ONLY))
        return fail(p, CLB_ERROR_ARGUMENT,
                    "The kernels %s %s, which its buffer forbids. Create that with "
                    "CL_MEM_READ_WRITE.", flags & CL_MEM_READ_ONLY ? "write" : "read", label);
    return hold(p, index, memory, NULL);
}

static int bind_image(clb_pipeline *p, const char *label, const clb_slot *slot, int plane,
                      cl_mem image)
{
    const clb_format *format = port_of(p, slot)->format;
    const int index = port_of(p, slot)->buffer + plane;
    region *r = p->regions + index;
    cl_image_format layout = {0, 0};
    size_t texel = 0, width = 0, height = 0;
    TRY(checked(p, INFO(clGetImageInfo, image, CL_IMAGE_FORMAT, layout), label));
    TRY(checked(p, INFO(clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE, texel), label));
    TRY(checked(p, INFO(clGetImageInfo, image, CL_IMAGE_WIDTH, width), label));
    TRY(checked(p, INFO(clGetImageInfo, image, CL_IMAGE_HEIGHT, height), label));
    const size_t step = (size_t)format->planes[plane].step;
    if ((texel != step && !(format->is_yuv && texel && step % texel == 0))
        || (layout.image_channel_data_type != format->image_types[0]
            && layout.image_channel_data_type != format->image_types[1])
        || layout.image_channel_order == CL_ARGB
        || (layout.image_channel_order == CL_BGRA && strcmp(slot->type, "bgra")))
        return fail(p, CLB_ERROR_ARGUMENT,
                    "The image of %s has the order 0x%x and the type 0x%x, and cannot hold %s. "
                    "Compile with the --format that the image has in memory.", label,
                    (unsigned)layout.image_channel_order, (unsigned)layout.image_channel_data_type,
                    slot->type);
    r->texels = r->row_bytes / texel;
    if (width < r->texels || height < r->rows)
        return fail(p, CLB_ERROR_ARGUMENT, "The image of %s is too small: it is %dx%d, but %dx%d "
                    "is needed.", label, (int)width, (int)height, (int)r->texels, (int)r->rows);
    r->root = image;
    r->start = 0;
    TRY(reserve(p, &r->copy, r->rows * r->row_bytes, NULL));
    return hold(p, index, r->copy.memory, image);
}

int clb_bind(clb_pipeline *p, const char *name, cl_mem buffer, size_t offset)
{
    const clb_slot *slot = NULL;
    cl_mem_object_type type = 0;
    char label[256];
    TRY(open_slot(p, name, 0, &slot));
    const clb_port *port = port_of(p, slot);
    region *r = p->regions + port->buffer;
    snprintf(label, sizeof label, "'%s'", name);
    TRY(type_of(p, label, buffer, &type));
    if (type != CL_MEM_OBJECT_BUFFER)
        return fail(p, CLB_ERROR_ARGUMENT, "%s is a tensor, and needs a buffer.", label);
    r->rows = 1;
    r->pitch = r->row_bytes = slot->size;
    TRY(bind_buffer(p, label, port->use, port->buffer, buffer, offset, ALIGNMENT));
    p->numbers[port->number] = (double)offset;
    p->states[slot - p->model->slots] = BOUND;
    return 0;
}

/* Checks all but the planes, and writes the frame's numbers. */
static int describe_frame(clb_pipeline *p, const clb_slot *slot, const clb_frame *frame,
                          double *numbers)
{
    const clb_format *format = port_of(p, slot)->format;
    double *own = numbers + port_of(p, slot)->number;
    const char *name = slot->name;
    if (!frame)
        return fail(p, CLB_ERROR_ARGUMENT, "The clb_frame of '%s' is NULL.", name);
    clb_frame f = *frame;
    if (!f.width && !f.height) {
        const int is_result = slot->role == CLB_OUTPUT;
        if (is_result && p->tables->result_width < 0
            && p->states[clb_find(p->model, "frame") - p->model->slots] == UNBOUND)
            return fail(p, CLB_ERROR_ARGUMENT, "The size of '%s' follows that of 'frame'. Bind "
                        "'frame' first, or give the size.", name);
        f.width = is_result ? (int)size_of(numbers, p->tables->result_width) : format->width;
        f.height = is_result ? (int)size_of(numbers, p->tables->result_height) : format->height;
    }
    if (f.width < 1 || f.height < 1 || f.width > MAX_SIDE || f.height > MAX_SIDE)
        return fail(p, CLB_ERROR_ARGUMENT, "'%s' is %dx%d. Give it a width and a height from 1 to "
                    "%d.", name, f.width, f.height, MAX_SIDE);
    f.matrix = f.matrix ? f.matrix : format->matrix;
    f.range = f.range ? f.range : format->range;
    if (format->is_yuv && (f.matrix < 1 || f.matrix > CLB_BT2020 || f.range < 1 || f.range > CLB_FULL))
        return fail(p, CLB_ERROR_ARGUMENT,
                    "'%s' is YUV, so it needs a matrix (CLB_BT601, CLB_BT709 or CLB_BT2020) and a "
                    "range (CLB_LIMITED or CLB_FULL). They are never guessed.", name);
    f.orientation = f.orientation ? f.orientation : format->orientation;
    if (f.orientation < 1 || f.orientation > 8)
        return fail(p, CLB_ERROR_ARGUMENT, "The orientation of '%s' is %d. Pass an EXIF value from "
                    "1 to 8.", name, f.orientation);
    const clb_rectangle whole = {0, 0, f.width, f.height};
    const clb_rectangle roi = f.roi.width || f.roi.height ? f.roi : whole;
    if (roi.x < 0 || roi.y < 0 || roi.width < 1 || roi.height < 1 || roi.x > f.width - roi.width
        || roi.y > f.height - roi.height)
        return fail(p, CLB_ERROR_ARGUMENT, "The roi of '%s' is not inside the %dx%d frame. Clip it "
                    "to the frame.", name, f.width, f.height);
    if (slot->role == CLB_OUTPUT && (f.orientation != 1 || memcmp(&roi, &whole, sizeof roi)))
        return fail(p, CLB_ERROR_ARGUMENT, "'%s' is written whole and upright. Leave its roi and "
                    "its orientation at 0.", name);

    own[CLB_WIDTH] = f.width;
    own[CLB_HEIGHT] = f.height;
    own[CLB_COLOURS] = format->is_yuv ? 2 * (f.matrix - 1) + f.range - 1 : 0;
    own[CLB_ROI] = roi.x;
    own[CLB_ROI + 1] = roi.y;
    own[CLB_ROI + 2] = roi.width;
    own[CLB_ROI + 3] = roi.height;
    own[CLB_ORIENTATION] = f.orientation;
    if (slot->role == CLB_OUTPUT)
        return 0;
    p->tables->derive(numbers);
    for (const clb_limit *limit = p->tables->limits; limit->message; limit++)
        if (numbers[limit->number] != 0)
            return fail(p, CLB_ERROR_ARGUMENT, "'%s' is %dx%d. %s", name, roi.width, roi.height,
                        limit->message);
    return 0;
}

static int bind_plane(clb_pipeline *p, const clb_slot *slot, const clb_frame *frame, int index)
{
    const clb_port *port = port_of(p, slot);
    const clb_plane *plane = frame->planes + index;
    const size_t sample = (size_t)port->format->sample_bytes;
    double *own = p->numbers + port->number;
    region *r = p->regions + port->buffer + index;
    cl_mem_object_type type = 0;
    char label[64];
    snprintf(label, sizeof label, "plane %d of '%s'", index, slot->name);
    TRY(type_of(p, label, plane->memory, &type));

    const int across = port->format->planes[index].across, down = port->format->planes[index].down;
    r->row_bytes = (size_t)(((int)own[CLB_WIDTH] + across - 1) / across * port->format->planes[index].step);
    r->rows = (size_t)(((int)own[CLB_HEIGHT] + down - 1) / down);
    r->pitch = plane->pitch ? plane->pitch : r->row_bytes;
    if (type == CL_MEM_OBJECT_BUFFER) {
        if (r->pitch < r->row_bytes || r->pitch % sample || (double)r->pitch > MAX_BYTES)
            return fail(p, CLB_ERROR_ARGUMENT,
                        "The pitch of %s is %.0f, but a row has %.0f bytes in samples of %d. Give "
                        "the pitch in bytes. For a negative one, set bottom_up.",
                        label, (double)r->pitch, (double)r->row_bytes, (int)sample);
        TRY(bind_buffer(p, label, port->use, port->buffer + index, plane->memory, plane->offset, sample));
    } else if (type != CL_MEM_OBJECT_IMAGE2D || plane->offset || plane->pitch) {
        return fail(p, CLB_ERROR_ARGUMENT, "The memory of %s must be a buffer, or a 2D image with "
                    "an offset and a pitch of 0.", label);
    } else {
        TRY(bind_image(p, label, slot, index, plane->memory));
    }
    for (int other = 0; other < index; other++)
        if (overlap(r, p->regions + port->buffer + other))
            return fail(p, CLB_ERROR_ARGUMENT, "The memory of %s overlaps that of plane %d. Give "
                        "each plane its own offset or image.", label, other);

    own += CLB_PLANES + 2 * index;
    own[0] = (double)(plane->offset + (frame->bottom_up ? (r->rows - 1) * r->pitch : 0));
    own[1] = frame->bottom_up ? -(double)r->pitch : (double)r->pitch;
    return 0;
}

int clb_bind_frame(clb_pipeline *p, const char *name, const clb_frame *frame)
{
    const clb_slot *slot = NULL;
    TRY(open_slot(p, name, 1, &slot));
    TRY(describe_frame(p, slot, frame, p->numbers));
    for (int i = 0; i < slot->planes && port_of(p, slot)->use & (CLB_READ | CLB_WRITTEN); i++)
        TRY(bind_plane(p, slot, frame, i));
    for (int i = 0; i < p->plan->buffer_count && slot->role == CLB_INPUT; i++)
        if (p->plan->buffers[i].size < 0)
            TRY(reserve(p, p->buffers + i, size_of(p->numbers, p->plan->buffers[i].size), NULL));
    p->states[slot - p->model->slots] = BOUND;
    return 0;
}

int clb_result_size(clb_pipeline *p, const clb_frame *frame, int *width, int *height)
{
    TRY(usable(p));
    if (!p->tables->result_width)
        return fail(p, CLB_ERROR_ARGUMENT, "%s makes no image. Its results have the sizes that "
                    "clb_find gives.", p->model->name);
    if (!width || !height)
        return fail(p, CLB_ERROR_ARGUMENT, "clb_result_size needs somewhere to write the size.");
    double *numbers = (double *)calloc((size_t)p->tables->number_count, sizeof *numbers);
    const int error = numbers ? describe_frame(p, clb_find(p->model, "frame"), frame, numbers)
                              : no_memory(p);
    *width = error ? 0 : (int)size_of(numbers, p->tables->result_width);
    *height = error ? 0 : (int)size_of(numbers, p->tables->result_height);
    free(numbers);
    return error;
}

int clb_set(clb_pipeline *p, const char *name, double value)
{
    const clb_setting *setting;
    TRY(usable(p));
    for (setting = p->tables->settings; name && setting->name; setting++) {
        if (strcmp(setting->name, name))
            continue;
        if (!(value >= setting->lowest && value <= setting->highest))
            return fail(p, CLB_ERROR_ARGUMENT, "'%s' must be between %g and %g, got %g.", name,
                        setting->lowest, setting->highest, value);
        p->numbers[setting->number] = value;
        return 0;
    }
    fail(p, 0, "%s has no setting '%.200s'. %s", p->model->name, name ? name : "",
         p->tables->settings->name ? "Its settings are:" : "It has none.");
    for (setting = p->tables->settings; setting->name; setting++)
        append_name(p, setting->name);
    return CLB_ERROR_ARGUMENT;
}

int clb_reset(clb_pipeline *p)
{
    TRY(usable(p));
    p->resets = 1;
    return 0;
}

/* ---- Running ---- */

/* The number of the slot's regions that the kernels touch. */
static int regions_of(const clb_pipeline *p, const clb_slot *slot)
{
    return port_of(p, slot)->use & (CLB_READ | CLB_WRITTEN) ? (slot->planes ? slot->planes : 1) : 0;
}

static int check_apart(clb_pipeline *p, const clb_slot *written, const clb_slot *other)
{
    const region *a = p->regions + port_of(p, written)->buffer;
    const region *b = p->regions + port_of(p, other)->buffer;
    for (int i = 0; i < regions_of(p, written); i++)
        for (int j = 0; j < regions_of(p, other); j++)
            if (overlap(a + i, b + j))
                return fail(p, CLB_ERROR_ARGUMENT, "'%s' overlaps '%s'. A result needs memory of "
                            "its own.", written->name, other->name);
    return 0;
}

static int check_slots(clb_pipeline *p)
{
    const clb_slot *slots = p->model->slots, *end = slots + p->model->slot_count;
    for (const clb_slot *slot = slots; slot < end; slot++)
        if (port_of(p, slot)->use && p->states[slot - slots] == UNBOUND)
            return fail(p, CLB_ERROR_ARGUMENT, "'%s' is not bound. Call %s first.", slot->name,
                        slot->planes ? "clb_bind_frame" : "clb_bind");
    p->tables->derive(p->numbers);
    for (const clb_slot *slot = slots; slot < end; slot++) {
        for (const clb_slot *other = slots; slot->role != CLB_INPUT && other < end; other++)
            if (other != slot)
                TRY(check_apart(p, slot, other));
        if (slot->role == CLB_OUTPUT && slot->planes) {
            const double *own = p->numbers + port_of(p, slot)->number;
            const int width = (int)size_of(p->numbers, p->tables->result_width);
            const int height = (int)size_of(p->numbers, p->tables->result_height);
            if (own[CLB_WIDTH] != width || own[CLB_HEIGHT] != height)
                return fail(p, CLB_ERROR_ARGUMENT,
                            "'%s' is %.0fx%.0f, but this frame gives %dx%d. Bind it with the size "
                            "that clb_result_size gives.",
                            slot->name, own[CLB_WIDTH], own[CLB_HEIGHT], width, height);
        }
    }
    return 0;
}

/* Negative if the command has failed, and positive until it has finished. */
static cl_int progress_of(cl_event event)
{
    cl_int progress = CL_COMPLETE;
    return INFO(clGetEventInfo, event, CL_EVENT_COMMAND_EXECUTION_STATUS, progress) ? -1 : progress;
}

/* The status stays set on the device until it has been reported, and holds any state still. */
static int report_fault(clb_pipeline *p)
{
    const cl_int status = p->clears_status ? 0 : p->status;
    replace_event(&p->report, NULL);
    if (!status)
        return 0;
    p->clears_status = 1;
    return fail(p, CLB_ERROR_FAULT, "An earlier run has failed, so its results and those of the "
                "runs since then are not valid. %s", p->plan->faults[status - 1]);
}

static int copy_images(clb_pipeline *p, chain *c, int role)
{
    for (const clb_slot *slot = p->model->slots; slot < p->model->slots + p->model->slot_count; slot++) {
        for (int i = 0; slot->role == role && i < regions_of(p, slot); i++) {
            const region *r = p->regions + port_of(p, slot)->buffer + i;
            const size_t origin[3] = {0, 0, 0}, size[3] = {r->texels, r->rows, 1};
            cl_mem copy = r->copy.memory;
            if (r->image)
                TRY(chained(p, c, role == CLB_INPUT
                    ? clEnqueueCopyImageToBuffer(c->queue, r->image, copy, origin, size, 0, AFTER(c))
                    : clEnqueueCopyBufferToImage(c->queue, copy, r->image, 0, origin, size, AFTER(c)),
                    "copying an image"));
        }
    }
    return 0;
}

static int run(clb_pipeline *p, chain *c)
{
    const clb_plan *plan = p->plan;
    for (int i = 0; i < p->model->slot_count; i++) {
        const clb_port *port = p->tables->ports + i;
        const size_t size = p->model->slots[i].size;
        if (p->states[i] == TO_BE_ZEROED || (p->resets && p->model->slots[i].role == CLB_STATE)) {
            TRY(fill(p, c, port->buffer, 0, (size_t)p->numbers[port->number], size));
            p->states[i] = BOUND;
        }
    }
    if (p->clears_status && plan->status >= 0)
        TRY(fill(p, c, plan->status, 0, 0, sizeof(cl_int)));
    TRY(copy_images(p, c, CLB_INPUT));
    TRY(replay(p, c, plan->commands + plan->loading_count, plan->commands + plan->command_count));
    TRY(copy_images(p, c, CLB_OUTPUT));
    if (plan->status >= 0)
        TRY(chained(p, c, clEnqueueReadBuffer(c->queue, p->buffers[plan->status].memory, CL_FALSE, 0,
                                              sizeof(cl_int), (void *)&p->status, AFTER(c)),
                    "reading the status"));
    p->resets = p->clears_status = 0;
    return 0;
}

int clb_enqueue(clb_pipeline *p, cl_command_queue queue, cl_uint waits, const cl_event *wait_list,
                cl_event *done)
{
    cl_command_queue_properties properties = 0;
    cl_context context = NULL;
    cl_device_id device = NULL;
    cl_event end = NULL;
    if (done)
        *done = NULL;
    TRY(usable(p));
    if (!queue || INFO(clGetCommandQueueInfo, queue, CL_QUEUE_CONTEXT, context)
        || INFO(clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE, device)
        || INFO(clGetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES, properties)
        || context != p->context || device != p->device)
        return fail(p, CLB_ERROR_ARGUMENT, "The queue must have the context and the device of the "
                    "one that clb_load was given.");
    for (cl_uint i = 0; i < waits; i++) /* Some drivers hang on a failed event. */
        if (!wait_list || !wait_list[i] || INFO(clGetEventInfo, wait_list[i], CL_EVENT_CONTEXT, context)
            || context != p->context || progress_of(wait_list[i]) < 0)
            return fail(p, CLB_ERROR_ARGUMENT, "Event %d of the wait list is missing, has failed, or "
                        "belongs to another context.", (int)i);
    TRY(check_slots(p));
    if (p->report && progress_of(p->report) <= 0)
        TRY(report_fault(p));

    cl_event *after = (cl_event *)malloc(((size_t)waits + 1) * sizeof *after);
    if (!after)
        return no_memory(p);
    for (cl_uint i = 0; i < waits; i++)
        after[i] = wait_list[i];
    if (p->last && progress_of(p->last) > 0)
        after[waits++] = p->last;
    chain c = {queue, !(properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE), waits,
               waits ? after : NULL, NULL, NULL};
    int error = run(p, &c);

    /* Even half a run must end before the next one uses the same scratch memory. */
    cl_int ended = clEnqueueMarkerWithWaitList(queue, c.waits, c.wait_list, &end);
    if (!ended)
        replace_event(&p->last, end);
    else
        clFinish(queue);
    replace_event(&c.last, NULL);
    free(after);
    ended = ended ? ended : clFlush(queue);
    error = error ? error : checked(p, ended, "ending a run");
    if (!error && p->plan->status >= 0 && !p->report && !clRetainEvent(end))
        p->report = end;
    if (!error && done && (error = checked(p, clRetainEvent(end), "retaining an event")) == 0)
        *done = end;
    return error;
}

int clb_check(clb_pipeline *p)
{
    TRY(usable(p));
    if (p->last && (progress_of(p->last) < 0 || clWaitForEvents(1, &p->last))) {
        replace_event(&p->last, NULL);
        return fail(p, CLB_ERROR_OPENCL, "The driver did not finish a run, or an event that it "
                    "waited for has failed.");
    }
    return report_fault(p);
}

const char *clb_label(const clb_model *model, int index)
{
    return model && index >= 0 && index < model->label_count ? model->labels[index] : NULL;
}

const char *clb_matrix_unit(const clb_pipeline *p) { return usable(p) ? NULL : p->plan->matrix_unit; }

const char *clb_message(const clb_pipeline *p)
{
    return p ? p->message : "There is no pipeline. The host may be out of memory.";
}
