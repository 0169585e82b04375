#include "bootstrap/arena.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct block {
    struct block *next;
    char *data;
    size_t bytes, start;
    bool is_shared, is_inherited;
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *blocks;
/* Freed ranges that still hold memory, by descending start. No two of them touch. */
static block *spares;
static _Atomic bool is_in_use; /* spares most programs the lock */
static int file = -1;
static struct stat file_identity;
static pid_t own_pid;
static size_t file_end;
static size_t kept_end; /* the file never gets shorter than this */

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* This fails only if no mapping can be split. Going on then could let a peer change a later
 * result. */
static void replace_mapping(char *data, size_t bytes, int protection)
{
    if (mmap(data, bytes, protection, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
        return;
    perror("orthostrat: cannot take a shared tensor back");
    abort();
}

static void drop(block **place)
{
    block *dropped = *place;
    *place = dropped->next;
    free(dropped);
}

static void unmap_in_child(void)
{
    for (block *each = blocks; each; each = each->next) {
        replace_mapping(each->data, each->bytes, PROT_NONE);
        each->is_shared = false;
        each->is_inherited = true;
    }
    while (spares)
        drop(&spares);
    if (file >= 0)
        close(file);
    file = -1;
    drop_lock();
}

static void register_fork_handler(void)
{
    pthread_atfork(take_lock, drop_lock, unmap_in_child);
}

static void prepare_for_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
}

static bool punch_hole(size_t start, size_t bytes)
{
    const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return fallocate(file, mode, (off_t)start, (off_t)bytes) == 0;
}

static void add_spare(block *freed)
{
    block **place = &spares;
    while (*place && (*place)->start > freed->start)
        place = &(*place)->next;
    freed->next = *place;
    *place = freed;
    for (place = &spares; (*place)->next;) {
        block *lower = (*place)->next;
        if (lower->start + lower->bytes == (*place)->start) {
            lower->bytes += (*place)->bytes;
            drop(place);
        } else {
            place = &(*place)->next;
        }
    }
    /* Shortening the file is the one way left to give memory back. */
    if (spares->start + spares->bytes == file_end && spares->start >= kept_end &&
        ftruncate(file, (off_t)spares->start) == 0) {
        file_end = spares->start;
        drop(&spares);
    }
}

/* The smallest that is large enough, or NULL. */
static block **find_spare(size_t bytes)
{
    block **best = NULL;
    for (block **place = &spares; *place; place = &(*place)->next)
        if ((*place)->bytes >= bytes && (!best || (*place)->bytes <= (*best)->bytes))
            best = place;
    return best;
}

static bool create_file(void)
{
    if (file >= 0)
        return true;
    if ((file = memfd_create("orthostrat tensors", MFD_CLOEXEC)) < 0)
        return false;
    fstat(file, &file_identity);
    own_pid = getpid();
    return true;
}

static ost_status claim(block *made, bool *is_reused, ost_error *error)
{
    if (!create_file())
        return ost_segment_fail(made->bytes, "memfd_create", error);
    block **spare = find_spare(made->bytes);
    *is_reused = spare != NULL;
    made->start = spare ? (*spare)->start : file_end;
    made->data =
        mmap(NULL, made->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)made->start);
    if (made->data == MAP_FAILED)
        return ost_segment_fail(made->bytes, "mmap", error);
    if (!spare) {
        file_end += made->bytes;
    } else if ((*spare)->bytes == made->bytes) {
        drop(spare);
    } else {
        (*spare)->start += made->bytes;
        (*spare)->bytes -= made->bytes;
    }
    return OST_OK;
}

ost_status ost_arena_allocate(size_t bytes, char **data, ost_error *error)
{
    prepare_for_forks();
    const size_t page = page_bytes(), pages = bytes / page + (bytes % page || bytes == 0);
    /* Reserving would not fail, but go on until the kernel killed something. */
    if (pages > (size_t)sysconf(_SC_PHYS_PAGES) || pages > UINT32_MAX)
        return ost_fail(error, OST_ERR_BACKEND,
                        "cannot get %zu bytes of shared memory: the host has less", bytes);
    block *made = malloc(sizeof *made);
    if (!made)
        return ost_fail_memory(error);
    *made = (block){.bytes = pages * page, .is_shared = true};
    bool is_reused = false;
    take_lock();
    ost_status status = claim(made, &is_reused, error);
    if (status == OST_OK) {
        made->next = blocks;
        blocks = made;
        is_in_use = true;
    }
    drop_lock();
    if (status != OST_OK) {
        free(made);
        return status;
    }
    *data = made->data;
    if ((status = ost_segment_reserve(file, made->start, made->bytes, error)) != OST_OK)
        ost_arena_free(made->data);
    else if (is_reused)
        memset(made->data, 0, made->bytes);
    return status;
}

static block *find(const char *data, size_t bytes, block **before)
{
    *before = NULL;
    for (block *each = blocks; each; *before = each, each = each->next) {
        const size_t offset = (uintptr_t)data - (uintptr_t)each->data;
        if (offset < each->bytes && bytes <= each->bytes - offset)
            return each;
    }
    return NULL;
}

void ost_arena_free(char *data)
{
    block *before;
    take_lock();
    block *found = find(data, 0, &before);
    if (before)
        before->next = found->next;
    else
        blocks = found->next;
    drop_lock();
    munmap(found->data, found->bytes);
    /* Peers may keep it mapped for long. */
    if (found->is_inherited || punch_hole(found->start, found->bytes) || !found->is_shared) {
        free(found);
        return;
    }
    take_lock();
    add_spare(found);
    drop_lock();
}

bool ost_arena_is_in_use(void)
{
    return is_in_use;
}

bool ost_arena_locate(const char *data, size_t bytes, ost_arena_address *address)
{
    if (!is_in_use)
        return false;
    block *before;
    take_lock();
    const block *found = find(data, bytes, &before);
    const bool is_shared = found && found->is_shared;
    if (is_shared)
        *address = (ost_arena_address){.pid = own_pid,
                                       .descriptor = file,
                                       .inode = (uint32_t)file_identity.st_ino,
                                       .block_pages = (uint32_t)(found->bytes / page_bytes()),
                                       .block_start = found->start,
                                       .start = found->start + (size_t)(data - found->data)};
    drop_lock();
    return is_shared;
}

void ost_arena_withdraw(char *data, size_t bytes)
{
    const size_t page = page_bytes(), offset = (uintptr_t)data % page;
    const size_t covered = (offset + bytes + page - 1) / page * page;
    block *before;
    take_lock();
    block *found = find(data, bytes, &before);
    if (found && !found->is_inherited) {
        found->is_shared = false;
        replace_mapping(data - offset, covered, PROT_READ | PROT_WRITE);
        punch_hole(found->start + (size_t)(data - found->data) - offset, covered);
    }
    drop_lock();
}

void ost_arena_keep_readable(void)
{
    take_lock();
    kept_end = file_end;
    drop_lock();
}

/* All arenas are on one device, which a process learns from its own. */
static bool find_device(dev_t *device)
{
    prepare_for_forks();
    take_lock();
    const bool has_file = create_file();
    *device = file_identity.st_dev;
    drop_lock();
    return has_file;
}

bool ost_arena_map(const ost_arena_address *address, ost_segment *mapping)
{
    dev_t device;
    if (!find_device(&device))
        return false;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", address->pid, address->descriptor);
    /* In another namespace the pid is another process's, whose file must not even be opened. */
    const int handle = open(path, O_PATH | O_CLOEXEC);
    if (handle < 0)
        return false;
    struct stat found;
    const bool is_arena = fstat(handle, &found) == 0 && found.st_dev == device &&
                          (uint32_t)found.st_ino == address->inode;
    snprintf(path, sizeof path, "/proc/self/fd/%d", handle);
    const int opened = is_arena ? open(path, O_RDWR | O_CLOEXEC) : -1;
    close(handle);
    if (opened < 0)
        return false;
    ost_error ignored;
    const ost_status status = ost_segment_map_part(
        mapping, address->block_start, address->block_pages * page_bytes(), opened, &ignored);
    close(opened);
    return status == OST_OK;
}
