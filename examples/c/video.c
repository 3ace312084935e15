/* Detects objects in a video. FFmpeg decodes it, and holds its frames in OpenCL images on its own
 * context. The detector runs on that context.
 *
 *     video FILE [PLATFORM.DEVICE]
 */
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/hwcontext.h>
#include <libavutil/hwcontext_opencl.h>

#include "common.h"
#include "detector.h"

static int check_av(int result)
{
    if (result < 0)
        stop("FFmpeg", av_err2str(result));
    return result;
}

/* A hardware decoder's frames would be mapped instead, with av_hwframe_map. */
static AVFrame *upload(AVBufferRef *device, AVBufferRef **pool, const AVFrame *decoded)
{
    AVHWFramesContext *frames = *pool ? (AVHWFramesContext *)(*pool)->data : NULL;
    if (decoded->format != AV_PIX_FMT_YUV420P && decoded->format != AV_PIX_FMT_YUVJ420P)
        stop("The video", "it is not yuv420p, which the detector was compiled for");
    if (!frames || frames->width != decoded->width || frames->height != decoded->height) {
        av_buffer_unref(pool);
        *pool = av_hwframe_ctx_alloc(device);
        frames = (AVHWFramesContext *)(*pool)->data;
        frames->format = AV_PIX_FMT_OPENCL;
        frames->sw_format = AV_PIX_FMT_YUV420P;
        frames->width = decoded->width;
        frames->height = decoded->height;
        check_av(av_hwframe_ctx_init(*pool));
    }
    AVFrame *uploaded = av_frame_alloc(), *plain = av_frame_clone(decoded);
    plain->format = AV_PIX_FMT_YUV420P;
    check_av(av_hwframe_get_buffer(*pool, uploaded, 0));
    check_av(av_hwframe_transfer_data(uploaded, plain, 0));
    check_av(av_frame_copy_props(uploaded, decoded));
    av_frame_free(&plain);
    return uploaded;
}

static clb_frame describe(const AVFrame *uploaded)
{
    clb_frame frame = {.width = uploaded->width, .height = uploaded->height};
    for (int i = 0; i < 3; i++)
        frame.planes[i].memory = (cl_mem)uploaded->data[i];
    /* A video with no tag is taken as players take it. */
    const enum AVColorSpace tag = uploaded->colorspace;
    const int is_hd = tag == AVCOL_SPC_UNSPECIFIED ? frame.height > 576 : tag == AVCOL_SPC_BT709;
    frame.matrix = tag == AVCOL_SPC_BT2020_NCL ? CLB_BT2020 : is_hd ? CLB_BT709 : CLB_BT601;
    frame.range = uploaded->color_range == AVCOL_RANGE_JPEG ? CLB_FULL : CLB_LIMITED;
    return frame;
}

int main(int argc, char **argv)
{
    AVFormatContext *file = NULL;
    AVBufferRef *device = NULL, *pool = NULL;
    const AVCodec *codec = NULL;
    cl_int error;
    if (argc < 2)
        stop("Usage", "video FILE [PLATFORM.DEVICE]");
    check_av(avformat_open_input(&file, argv[1], NULL, NULL));
    check_av(avformat_find_stream_info(file, NULL));
    const int stream = check_av(av_find_best_stream(file, AVMEDIA_TYPE_VIDEO, -1, -1, &codec, 0));
    AVCodecContext *decoder = avcodec_alloc_context3(codec);
    check_av(avcodec_parameters_to_context(decoder, file->streams[stream]->codecpar));
    check_av(avcodec_open2(decoder, codec, NULL));

    check_av(av_hwdevice_ctx_create(&device, AV_HWDEVICE_TYPE_OPENCL, argc > 2 ? argv[2] : "0.0",
                                    NULL, 0));
    const AVOpenCLDeviceContext *opencl = ((AVHWDeviceContext *)device->data)->hwctx;
    cl_command_queue queue = clCreateCommandQueue(opencl->context, opencl->device_id, 0, &error);
    check_cl(error);
    clb_pipeline *pipeline = load(queue, &detector);
    cl_mem *results = bind_tensors(opencl->context, &detector, pipeline, CL_MEM_READ_WRITE);

    AVPacket *packet = av_packet_alloc();
    AVFrame *decoded = av_frame_alloc();
    for (int number = 0, has_more = 1; has_more; av_packet_unref(packet)) {
        has_more = av_read_frame(file, packet) >= 0;
        if (has_more && packet->stream_index != stream)
            continue;
        check_av(avcodec_send_packet(decoder, has_more ? packet : NULL));
        while (avcodec_receive_frame(decoder, decoded) >= 0) {
            AVFrame *uploaded = upload(device, &pool, decoded);
            const clb_frame frame = describe(uploaded);
            check(pipeline, clb_bind_frame(pipeline, "frame", &frame));
            check(pipeline, clb_enqueue(pipeline, queue, 0, NULL, NULL));
            print_detections(queue, &detector, results, number++);
            av_frame_free(&uploaded); /* The run has ended, so FFmpeg may reuse the images. */
        }
    }
    check(pipeline, clb_check(pipeline));

    release(&detector, pipeline, results);
    clReleaseCommandQueue(queue);
    av_frame_free(&decoded);
    av_packet_free(&packet);
    av_buffer_unref(&pool);
    av_buffer_unref(&device);
    avcodec_free_context(&decoder);
    avformat_close_input(&file);
    return 0;
}
