/* Detects objects in one NV12 frame. clbridge's kernels run before and after the model, which runs
 * on ONNX Runtime, in the mapped buffers themselves.
 *
 *     stages MODEL.onnx FRAME.nv12 WIDTH HEIGHT
 */
#include <onnxruntime_c_api.h>
#include <string.h>

#include "common.h"
#include "halves.h"

#define PREFIX "model/"
#define MOST_TENSORS 32

static const OrtApi *ort;

static void check_ort(OrtStatus *status)
{
    if (status)
        stop("ONNX Runtime", ort->GetErrorMessage(status));
}

static OrtSession *open_session(OrtEnv *environment, const char *path)
{
    OrtSessionOptions *options;
    OrtSession *session;
    size_t size;
    void *model = read_file(path, &size);
    check_ort(ort->CreateSessionOptions(&options));
    /* Append your provider to the options here, such as DirectML or CUDA. */
    check_ort(ort->CreateSessionFromArray(environment, model, size, options, &session));
    ort->ReleaseSessionOptions(options);
    free(model);
    return session;
}

/* A tensor that ONNX Runtime has on loan. */
typedef struct {
    cl_mem buffer;
    void *mapped;
    OrtValue *value;
} loan;

/* Maps the model's tensors among the slots, and binds them. Returns their number. */
static int lend(cl_command_queue queue, const clb_model *half, const cl_mem *buffers,
                OrtIoBinding *binding, loan *loans)
{
    OrtMemoryInfo *host;
    int count = 0;
    check_ort(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
    for (int i = 0; i < half->slot_count; i++) {
        const clb_slot *slot = half->slots + i;
        const int is_input = slot->role == CLB_OUTPUT; /* The first half writes the model's input. */
        int64_t shape[8];
        cl_int error;
        if (strncmp(slot->name, PREFIX, strlen(PREFIX)))
            continue;
        if (strcmp(slot->type, "float32") || slot->rank > 8 || count == MOST_TENSORS / 2)
            stop(slot->name, "this example takes only a few tensors, of float32");
        for (int axis = 0; axis < slot->rank; axis++)
            shape[axis] = (int64_t)slot->shape[axis];
        loan *l = loans + count++;
        l->buffer = buffers[i];
        l->mapped = clEnqueueMapBuffer(queue, l->buffer, CL_TRUE,
                                       is_input ? CL_MAP_READ : CL_MAP_WRITE_INVALIDATE_REGION, 0,
                                       slot->size, 0, NULL, NULL, &error);
        check_cl(error);
        check_ort(ort->CreateTensorWithDataAsOrtValue(host, l->mapped, slot->size, shape,
                                                      (size_t)slot->rank,
                                                      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &l->value));
        const char *name = slot->name + strlen(PREFIX);
        check_ort((is_input ? ort->BindInput : ort->BindOutput)(binding, name, l->value));
    }
    ort->ReleaseMemoryInfo(host);
    return count;
}

static void run_model(cl_command_queue queue, OrtSession *session, const cl_mem *before,
                      const cl_mem *after)
{
    OrtIoBinding *binding;
    loan loans[MOST_TENSORS];
    check_ort(ort->CreateIoBinding(session, &binding));
    int count = lend(queue, &halves_pre, before, binding, loans);
    count += lend(queue, &halves_post, after, binding, loans + count);
    check_ort(ort->RunWithBinding(session, NULL, binding));
    check_ort(ort->SynchronizeBoundOutputs(binding));
    ort->ReleaseIoBinding(binding);
    for (loan *l = loans; l < loans + count; l++) {
        ort->ReleaseValue(l->value);
        check_cl(clEnqueueUnmapMemObject(queue, l->buffer, l->mapped, 0, NULL, NULL));
    }
}

int main(int argc, char **argv)
{
    cl_platform_id platform;
    cl_device_id device;
    cl_int error;
    OrtEnv *environment;
    size_t size;
    if (argc != 5)
        stop("Usage", "stages MODEL.onnx FRAME.nv12 WIDTH HEIGHT");
    check_cl(clGetPlatformIDs(1, &platform, NULL));
    check_cl(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    check_cl(error);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, &error);
    check_cl(error);

    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check_ort(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "stages", &environment));
    check_ort(ort->DisableTelemetryEvents(environment));
    OrtSession *session = open_session(environment, argv[1]);
    clb_pipeline *pre = load(queue, &halves_pre), *post = load(queue, &halves_post);
    cl_mem *before = bind_tensors(context, &halves_pre, pre, CL_MEM_ALLOC_HOST_PTR);
    cl_mem *after = bind_tensors(context, &halves_post, post, CL_MEM_ALLOC_HOST_PTR);

    void *pixels = read_file(argv[2], &size);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size, pixels, &error);
    check_cl(error);
    free(pixels);
    clb_frame frame = {.width = atoi(argv[3]), .height = atoi(argv[4])};
    frame.planes[0].memory = frame.planes[1].memory = buffer;
    frame.planes[1].offset = (size_t)frame.width * (size_t)frame.height;

    check(pre, clb_bind_frame(pre, "frame", &frame));
    check(pre, clb_enqueue(pre, queue, 0, NULL, NULL));
    run_model(queue, session, before, after);
    check(post, clb_bind_frame(post, "frame", &frame)); /* It maps the boxes back to this frame. */
    check(post, clb_enqueue(post, queue, 0, NULL, NULL));
    print_detections(queue, &halves_post, after, 0);

    release(&halves_pre, pre, before);
    release(&halves_post, post, after);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(environment);
    clReleaseMemObject(buffer);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
    return 0;
}
