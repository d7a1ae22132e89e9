/* All that differs between Windows and the other systems: exports, aligned memory, and the way to torch's threads. */
#define ALIGNMENT 64

#ifndef _WIN32
#define EXPORTED

static inline void *allocate_aligned(size_t bytes) { return aligned_alloc(ALIGNMENT, bytes); }
static inline void free_aligned(void *memory) { free(memory); }

/* `pool.parallel` is GOMP_parallel, which the runtimes of GCC, LLVM and Intel all have. */
static inline void on_each_thread(struct pool pool, void (*work)(void *), void *shared) {
    typedef void parallel(void (*)(void *), void *, unsigned threads, unsigned flags);
    ((parallel *)(intptr_t)pool.parallel)(work, shared, pool.threads, 0);
}

#else
#ifndef __clang__
#error "On Windows the kernel needs Clang: MSVC has no vector extensions, and GCC does not align the stack for AVX."
#endif
#include <malloc.h>

#define EXPORTED __declspec(dllexport)

static inline void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, ALIGNMENT); }
static inline void free_aligned(void *memory) { _aligned_free(memory); }

static void start_thread(int32_t *global_id, int32_t *team_id, void (*work)(void *), void *shared) { work(shared); }

/* `pool.parallel` is __kmpc_fork_call, since the runtime has no GOMP_parallel here. It uses as many threads as torch
 * last set. Its first argument is the place in the source, as a compiler describes it for the runtime's messages. */
static inline void on_each_thread(struct pool pool, void (*work)(void *), void *shared) {
    static struct { int32_t reserved, flags, unused[2]; const char *text; } place = {.flags = 2, .text = ";;;0;0;;"};
    typedef void fork_call(void *place, int32_t arguments, void *start, ...);
    ((fork_call *)(intptr_t)pool.parallel)(&place, 2, start_thread, work, shared);
}
#endif
