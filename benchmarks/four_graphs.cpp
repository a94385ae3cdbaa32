// The least that a host can do for a stream of small items: four graphs in turn, each on mapped memory.
#include <string.h>

struct Lane {
    void *graph, *stream, *input, *output;
};

// `launch` and `synchronize` are the driver's cuGraphLaunch and cuStreamSynchronize. Returns 0 on success.
extern "C" int stream_items(int (*launch)(void*, void*), int (*synchronize)(void*), const Lane* lanes,
                            const char* items, long distinct, long count, long bytes, char* result) {
    for (long index = 0; index < count + 4; ++index) {
        const Lane& lane = lanes[index % 4];
        if (index >= 4) {
            if (int status = synchronize(lane.stream)) return status;
            memcpy(result, lane.output, bytes);
        }
        if (index < count) {
            memcpy(lane.input, items + index % distinct * bytes, bytes);
            if (int status = launch(lane.graph, lane.stream)) return status;
        }
    }
    return 0;
}
