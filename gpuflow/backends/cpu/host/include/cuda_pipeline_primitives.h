// An asynchronous copy is made at once, so there is nothing to wait for.
#pragma once

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes, size_t zeroed = 0) {
    memcpy(to, from, bytes - zeroed);
    memset(static_cast<char*>(to) + bytes - zeroed, 0, zeroed);
}

inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t) {}
