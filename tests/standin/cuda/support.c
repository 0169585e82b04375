/* The lock, the settings, handles, and helpers that cannot fail. */
#include "driver.h"

#include <signal.h>

struct standin_settings standin_settings = {.devices = 8};
pthread_mutex_t standin_mutex = PTHREAD_MUTEX_INITIALIZER;

/* For processes that find the libraries through the environment. */
__attribute__((constructor)) static void read_settings(void)
{
    const char *devices = getenv("STANDIN_DEVICES");
    if (devices)
        standin_settings.devices = (int)strtol(devices, NULL, 10);
}

static _Noreturn void die(const char *lack)
{
    fprintf(stderr, "stand-in: out of %s\n", lack);
    abort();
}

void *standin_alloc(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        die("memory");
    return memory;
}

/* Lists keep no capacity: they double whenever their count is a power of two. */
void *standin_grow(void *items, size_t count, size_t size)
{
    if (count & (count - 1))
        return items;
    void *grown = realloc(items, (count ? 2 * count : 1) * size);
    if (!grown)
        die("memory");
    return grown;
}

pthread_t standin_spawn(void *(*run)(void *), void *argument)
{
    /* Signals belong to the program's own threads; faults must still reach its handlers. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, argument))
        die("threads");
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return thread;
}

typedef struct {
    standin_kind kind;
    void *object;
} handle_entry;

/* Above 32 bits, so that a truncated handle is refused. */
static const uintptr_t FIRST_HANDLE = 0x5d0000000000;
static STANDIN_LIST(handle_entry) handles;

static size_t handle_index(const void *handle)
{
    return ((uintptr_t)handle - FIRST_HANDLE) / 16;
}

void *standin_handle_new(standin_kind kind, void *object)
{
    STANDIN_PUSH(handles, (handle_entry){kind, object});
    return (void *)(FIRST_HANDLE + 16 * (handles.count - 1));
}

void *standin_handle_find(standin_kind kind, const void *handle)
{
    const size_t index = handle_index(handle);
    if ((uintptr_t)handle % 16 || index >= handles.count || handles.items[index].kind != kind)
        return NULL;
    return handles.items[index].object;
}

void standin_handle_drop(const void *handle)
{
    handles.items[handle_index(handle)].object = NULL;
}
