/* The runtime for the code that `clbridge compile` writes. It needs OpenCL 1.2 and the C library.
 *
 * Each function that returns an int gives 0, or an error that clb_message describes. There is no
 * global state. One thread may use a pipeline at a time.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef CLBRIDGE_H
#define CLBRIDGE_H

#include <stddef.h>
#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif

/* Generated code works only with the runtime that was written beside it. */
#define CLB_VERSION 0x00000000

/* The symbols stay inside your library, so that plug-ins cannot take one another's. */
#ifndef CLB_API
#if defined(__GNUC__) && !defined(_WIN32)
#define CLB_API __attribute__((visibility("hidden")))
#else
#define CLB_API
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CLB_OK,
    CLB_ERROR_ARGUMENT, /* A name, a buffer, a frame or a queue does not fit. */
    CLB_ERROR_WEIGHTS,  /* They are damaged, or belong to other code. */
    CLB_ERROR_DEVICE,   /* No plan could be built for the device. */
    CLB_ERROR_OPENCL,   /* The driver refused a call. */
    CLB_ERROR_MEMORY,   /* The host or the device has too little. */
    CLB_ERROR_FAULT     /* An earlier run met a bad index, an overflow or a division by zero. */
};
enum { CLB_BT601 = 1, CLB_BT709, CLB_BT2020 };
enum { CLB_LIMITED = 1, CLB_FULL };
enum { CLB_INPUT = 1, CLB_OUTPUT, CLB_STATE };

/* A buffer, or a 2D image. The offset and the pitch count bytes, and are 0 for an image. */
typedef struct {
    cl_mem memory;
    size_t offset, pitch;
} clb_plane;

typedef struct {
    int x, y, width, height;
} clb_rectangle;

/* A zero size, matrix, range or orientation means the compiled one. A zero pitch means packed rows,
 * and an empty roi the whole frame. Every plane needs its memory and its offset. */
typedef struct {
    int width, height;
    clb_plane planes[4];
    int matrix, range;
    clb_rectangle roi;
    int orientation; /* As in EXIF, from 1 to 8. */
    int bottom_up;
} clb_frame;

typedef struct {
    const char *cache_folder; /* An existing folder for built programs, in UTF-8, or NULL. */
    int matrix_unit;          /* 0 is "auto", 1 is True, and -1 is False. */
} clb_options;

/* Something to bind. A tensor is dense and in C order. A frame has no shape and no size. */
typedef struct {
    const char *name;
    int role;         /* CLB_INPUT, CLB_OUTPUT or CLB_STATE. */
    const char *type; /* Such as "float32", or a frame's pixel format. */
    int rank;
    const size_t *shape;
    size_t size; /* In bytes. */
    int planes;  /* 0 for a tensor. */
} clb_slot;

typedef struct {
    const char *name;
    int slot_count;
    const clb_slot *slots;
    int label_count;
    const char *const *labels; /* In UTF-8. */
    size_t weights_size;
    const struct clb_tables *tables;
} clb_model;

typedef struct clb_pipeline clb_pipeline;

/* Builds the kernels and uploads the weights, which you may free afterwards. It blocks, but it puts
 * nothing on your queue. `options` may be NULL. A failed load needs a release too. */
CLB_API int clb_load(cl_command_queue queue, const clb_model *model, const void *weights,
                     size_t size, const clb_options *options, clb_pipeline **pipeline);

/* The address must be a multiple of 16. The pipeline retains the buffer until the slot is bound
 * again. After an error, the slot is unbound. */
CLB_API int clb_bind(clb_pipeline *pipeline, const char *name, cl_mem buffer, size_t offset);

/* As clb_bind. It allocates if the frame needs more scratch memory than any before. */
CLB_API int clb_bind_frame(clb_pipeline *pipeline, const char *name, const clb_frame *frame);

/* Changes "score", "iou" or "threshold" for the runs that follow. */
CLB_API int clb_set(clb_pipeline *pipeline, const char *name, double value);

/* Enqueues one run on any queue of the same context and device, and never waits. You may bind the
 * next frame at once. `done` may be NULL, and otherwise you release the event. If it finds that an
 * earlier run has met a fault, it enqueues nothing and returns CLB_ERROR_FAULT. */
CLB_API int clb_enqueue(clb_pipeline *pipeline, cl_command_queue queue, cl_uint waits,
                        const cl_event *wait_list, cl_event *done);

/* Waits for all runs, and reports a fault that clb_enqueue has not. */
CLB_API int clb_check(clb_pipeline *pipeline);

/* The next run starts by setting the states that are bound then to zeros. */
CLB_API int clb_reset(clb_pipeline *pipeline);

/* The size of "image" for this frame, whose planes are not looked at. */
CLB_API int clb_result_size(clb_pipeline *pipeline, const clb_frame *frame, int *width, int *height);

/* These give NULL if there is none. */
CLB_API const clb_slot *clb_find(const clb_model *model, const char *name);
CLB_API const char *clb_label(const clb_model *model, int index);
CLB_API const char *clb_matrix_unit(const clb_pipeline *pipeline);

/* The latest error. After a load that has succeeded, it is empty, or says what was not possible. */
CLB_API const char *clb_message(const clb_pipeline *pipeline);

/* Runs that are under way still finish. It waits for them only if the model can report a fault. */
CLB_API void clb_release(clb_pipeline *pipeline);

#ifdef CLB_TABLES /* The rest is for generated code and the runtime. */

/* A pipeline has an array of numbers. Binding gives some, and the generated code derives the rest.
 * A tensor gives its offset. A frame gives these, and then each plane's offset and pitch. */
enum { CLB_WIDTH, CLB_HEIGHT, CLB_COLOURS, CLB_ROI, CLB_ORIENTATION = CLB_ROI + 4, CLB_PLANES };

static inline double clb_min(double a, double b) { return a < b ? a : b; }
static inline double clb_max(double a, double b) { return a > b ? a : b; }
/* Of whole numbers, rounded down. The divisor is positive. */
static inline double clb_quotient(double a, double b)
{
    return (double)((long long)a / (long long)b - ((long long)a % (long long)b < 0));
}

/* A constant, or with CLB_NUMBER one of the numbers. */
typedef long long clb_size;
#define CLB_NUMBER(index) (-1 - (index))

/* Those from CLB_SLOT on are set in every run. */
enum { CLB_NULL, CLB_INT, CLB_LONG, CLB_WORDS, CLB_BUFFER, CLB_SLOT, CLB_INTS, CLB_LONGS, CLB_FLOATS };
typedef struct {
    short kind, size;
    int value; /* Or the index of a word, a buffer or a number. */
} clb_argument;

enum { CLB_LAUNCH, CLB_FILL, CLB_COPY, CLB_REPEAT, CLB_FLUSH, CLB_COMPARE };
/*              target   source        count      start              size
 * CLB_LAUNCH   program  1st argument  arguments  global offset      global size
 * CLB_FILL     buffer   the byte                 offset             bytes
 * CLB_COPY     buffer   buffer                   both offsets       bytes
 * CLB_REPEAT   counter                commands   first value, step  rounds
 * CLB_COMPARE  buffer   buffer                                      bytes */
typedef struct {
    int kind;
    const char *kernel;
    int target, source, count, rank;
    clb_size start[3], size[3];
    int group[3];
} clb_command;

enum { CLB_BOUND, CLB_CONSTANT, CLB_SCRATCH };
typedef struct {
    int kind, only_for_loading;
    clb_size size, place; /* A constant's place is in the weights. */
} clb_buffer;

typedef struct {
    const char *id, *file, *options;
    int first, count; /* Its source is the texts that this part of `order` lists. */
} clb_program;

/* The plan for one kind of card. */
typedef struct {
    const char *matrix_unit;
    int proven;
    cl_uint vendor; /* 0 for any. */
    const char *name_start, *extension;
    cl_ulong local_memory;
    const clb_buffer *buffers;
    int buffer_count;
    const clb_command *commands;
    int loading_count, command_count; /* The first commands run only once. */
    int status;                       /* The buffer in which kernels report a fault, or -1. */
    const char *const *faults;
} clb_plan;

typedef struct {
    int sample_bytes;
    cl_channel_type image_types[2];
    struct {
        int step, across, down; /* A unit of `step` bytes serves `across` by `down` pixels. */
    } planes[3];
    int is_yuv, width, height, matrix, range, orientation;
} clb_format;

/* How the kernels use a slot. One that they do not use at all need not be bound. */
enum { CLB_READ = 1, CLB_WRITTEN = 2, CLB_MEASURED = 4 };
typedef struct {
    int use, buffer, number; /* The first of its buffers, and of its numbers. */
    const clb_format *format;
} clb_port;

typedef struct {
    const char *name;
    int number;
    double initial, lowest, highest;
} clb_setting;

/* A frame is refused if it makes this number other than 0. */
typedef struct {
    int number;
    const char *message;
} clb_limit;

typedef struct clb_tables {
    cl_uint checksum; /* The weights' CRC-32. */
    const clb_port *ports;
    int bound_buffers, number_count;
    void (*derive)(double *numbers);
    const clb_setting *settings; /* This list and the next end with a null text. */
    const clb_limit *limits;
    clb_size result_width, result_height;
    const char *const *texts;
    const unsigned short *order;
    const char *division[2]; /* The build option, by whether division can be correctly rounded. */
    const clb_program *programs;
    int program_count;
    const cl_uint *words;
    const clb_argument *arguments;
    const clb_plan *plans;
    int plan_count;
} clb_tables;

#endif

#ifdef __cplusplus
}
#endif

#elif CLB_VERSION != 0x00000000
#error "These files come from different versions of clbridge. Run clbridge compile for each model."
#endif
