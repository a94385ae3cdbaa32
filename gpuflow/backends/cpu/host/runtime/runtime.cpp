// The functions that Python calls: see native.py. This is the runtime's only translation unit.
#include <dlfcn.h>
#include <string.h>

#include "pool.h"

using namespace gpuflow::host;

#define GPUFLOW_EXPORT extern "C" __attribute__((visibility("default")))

static thread_local char last_message[message_bytes];

__attribute__((constructor)) static void set_up() { Pool::instance.set_up(); }

// Why this thread's last call failed.
GPUFLOW_EXPORT const char* gpuflow_message() { return last_message; }

GPUFLOW_EXPORT Library* gpuflow_open(const char* path) {
    void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void* exports = handle ? dlsym(handle, "gpuflow_exports") : nullptr;
    if (exports) return new Library{handle, static_cast<const Exports*>(exports)};
    snprintf(last_message, message_bytes, "%s", dlerror());
    return nullptr;
}

// Unloads the module. Launches that still refer to it fail from now on.
GPUFLOW_EXPORT void gpuflow_close(Library* library) {
    if (!Pool::instance.close(*library)) return;
    dlclose(library->handle);
    while (SharedArena* arena = library->arenas) {
        library->arenas = arena->next;
        arena->memory.unmap();
        delete arena;
    }
}

GPUFLOW_EXPORT void gpuflow_free(Library* library) {
    gpuflow_close(library);
    delete library;
}

GPUFLOW_EXPORT const volatile void* gpuflow_variable(Library* library, size_t number) {
    return library->exports->variables[number];
}

// Zero past the last parameter.
GPUFLOW_EXPORT size_t gpuflow_parameter_size(Library* library, size_t kernel, size_t parameter) {
    const KernelEntry& entry = library->exports->kernels[kernel];
    return parameter < entry.parameter_count ? entry.parameter_sizes[parameter] : 0;
}

GPUFLOW_EXPORT int gpuflow_run(Launch* launch, bool interruptible) {
    Run run{*launch, uint64_t(launch->grid.x) * launch->grid.y * launch->grid.z, interruptible};
    run.message = last_message;
    const Outcome outcome = Pool::instance.execute(run);
    if (run.printed) fflush(stdout);
    return outcome;
}
