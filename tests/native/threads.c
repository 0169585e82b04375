/* A random program on shared memory, for ThreadSanitizer: threads RANKS CALLS SEED.
 *
 * It sees only threads, and only one address, so ranks are threads here and all map a segment at
 * the same place. Link with --wrap=mmap and --wrap=munmap. */
#include <sys/mman.h>
#include <sys/stat.h>

#include "bootstrap/arena.h"
#include "comm/lifecycle.h"
#include "ranks.h"
#include "record/record_file.h"

enum { MOST_RANKS = 8, MOST_SEGMENTS = 256, IN_FLIGHT = 4 };

static int32_t size;
static long call_count;
static uint64_t seed;
static pthread_barrier_t all;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void *__real_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset);

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static ino_t files[MOST_SEGMENTS];
    static off_t offsets[MOST_SEGMENTS];
    static void *bases[MOST_SEGMENTS];
    struct stat found;
    if (file < 0 || fstat(file, &found) < 0)
        return __real_mmap(at, bytes, protection, flags, file, offset);
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (bases[i] && (files[i] != found.st_ino || offsets[i] != offset))
        REQUIRE(++i < MOST_SEGMENTS, "");
    files[i] = found.st_ino;
    offsets[i] = offset;
    void *base = bases[i] ? bases[i] : __real_mmap(at, bytes, protection, flags, file, offset);
    bases[i] = base;
    pthread_mutex_unlock(&lock);
    return base;
}

int __wrap_munmap(void *at, size_t bytes)
{
    (void)at, (void)bytes;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

typedef struct {
    ost_request request;
    int32_t salt;
    bool is_posted;
    char *shared[2]; /* if not NULL, blocks of the arena for its input and its output */
    void *allocated[2];
} call;

static int32_t element(const call *made, int32_t rank, size_t index)
{
    return made->salt + 7919 * rank + (int32_t)index;
}

static size_t length_of(ost_side_rule side, size_t count)
{
    return side.parted ? count * (size_t)size : count;
}

static char *place(call *made, size_t side, size_t length)
{
    if (made->shared[side])
        return memset(made->shared[side] + sizeof(int32_t) * (size_t)made->salt, 0, 4 * length);
    return made->allocated[side] = calloc(length, sizeof(int32_t));
}

static void post(call *made, ost_comm *comm, ost_kind method, int32_t root, size_t count)
{
    prepare(&made->request, comm, method, root);
    made->allocated[0] = made->allocated[1] = NULL;
    ost_op *op = &made->request.op;
    const ost_rule *rule = &ost_rules[method];
    if (ost_op_sends(op, op->position)) {
        int32_t *sent = (int32_t *)place(made, 0, length_of(rule->send, count));
        for (size_t i = 0; i < length_of(rule->send, count); i++)
            sent[i] = element(made, op->position, i);
        op->send = (ost_span){.data = (char *)sent, .count = count};
    }
    if (ost_op_receives(op, op->position))
        op->recv = (ost_span){.data = place(made, 1, length_of(rule->recv, count)), .count = count};
    ost_error error;
    REQUIRE(!ost_post(&made->request, &error), error.message);
    made->is_posted = true;
}

static int32_t due(const call *made, size_t index)
{
    const ost_op *op = &made->request.op;
    const ost_rule *rule = &ost_rules[op->kind];
    const size_t count = op->recv.count;
    const size_t at = index % count + (rule->send.parted ? (size_t)op->position * count : 0);
    if (!rule->reduces)
        return element(made, rule->recv.parted ? (int32_t)(index / count) : op->root, at);
    int32_t total = 0;
    for (int32_t rank = 0; rank < size; rank++)
        total += element(made, rank, at);
    return total;
}

static ost_status finish(call *made, int64_t limit, ost_error *error)
{
    if (!made->is_posted)
        return OST_OK;
    ost_request *request = &made->request;
    const ost_op *op = &request->op;
    const ost_status status = ost_wait(&request, 1, limit, WAITER, error);
    for (size_t i = 0; !status && i < length_of(ost_rules[op->kind].recv, op->recv.count); i++)
        REQUIRE(((int32_t *)op->recv.data)[i] == due(made, i), ost_rules[op->kind].name);
    free(made->allocated[0]);
    free(made->allocated[1]);
    made->is_posted = false;
    return status;
}

static void finish_well(call pair[2])
{
    ost_error error;
    REQUIRE(!finish(&pair[0], OST_FOREVER, &error) && !finish(&pair[1], OST_FOREVER, &error),
            error.message);
}

static void run_program(ost_comm *const comms[2], int32_t rank)
{
    static const size_t COUNTS[] = {8, 8, 600, 600, 3000, 3000, 40000, 220000};
    uint64_t shared = seed, own = seed + 1 + (uint64_t)rank;
    call calls[IN_FLIGHT][2] = {0};
    for (long number = 0; number < call_count; number++) {
        call *pair = calls[number % IN_FLIGHT];
        finish_well(pair);
        ost_comm *comm = comms[draw(&shared, 2)];
        const ost_kind method = (ost_kind)draw(&shared, OST_BARRIER + 1);
        const int32_t root = (int32_t)draw(&shared, (uint64_t)size);
        const size_t count = 1 + draw(&shared, COUNTS[draw(&shared, OST_LENGTH(COUNTS))]);
        pair[0].salt = pair[1].salt = (int32_t)draw(&shared, 1000);
        if (ost_rules[method].pairwise) {
            post(&pair[0], comm, OST_SEND, (rank + root) % size, count);
            post(&pair[1], comm, OST_RECV, (rank + size - root) % size, count);
        } else {
            post(pair, comm, method, root, count);
        }
        for (size_t i = 0; i < 2 && pair[i].is_posted; i++)
            ost_hand_to_progress(&pair[i].request);
        if (draw(&own, 2))
            finish_well(pair);
        if (draw(&own, 50) == 0) /* Long enough for the others to sleep, and show a stall. */
            ost_sleep((int64_t)draw(&own, 30) * OST_MILLISECOND);
    }
    for (size_t i = 0; i < IN_FLIGHT; i++)
        finish_well(calls[i]);
}

/* Every kind on shared tensors, and then with some that are not. The next call overwrites them at
 * once, so a peer that is not done with them races. */
static void run_shared(ost_comm *comm, int32_t rank)
{
    enum { KINDS = OST_SEND + 1, PART = 8200, MESSAGE = 32000 };
    uint64_t own = seed + (uint64_t)rank;
    char *blocks[2];
    ost_error error;
    for (size_t side = 0; side < 2; side++)
        REQUIRE(
            !ost_arena_allocate(sizeof(int32_t) * PART * (MOST_RANKS + 1), &blocks[side], &error),
            error.message);
    for (int32_t number = 0; number < 2 * KINDS + 4; number++) {
        const ost_kind method = number < 2 * KINDS ? (ost_kind)(number % KINDS) : OST_SEND;
        call pair[2] = {{.salt = number}, {.salt = number}};
        for (size_t side = 0; side < 2; side++)
            if (number < KINDS || draw(&own, 4))
                pair[0].shared[side] = pair[1].shared[side] = blocks[side];
        if (method == OST_SEND) {
            post(&pair[0], comm, OST_SEND, (rank + 1) % size, MESSAGE);
            post(&pair[1], comm, OST_RECV, (rank + size - 1) % size, MESSAGE);
            ost_hand_to_progress(&pair[1].request);
        } else {
            const bool is_parted = ost_rules[method].send.parted || ost_rules[method].recv.parted;
            post(pair, comm, method, number % size, is_parted ? PART : PART * (size_t)size);
        }
        finish_well(pair);
    }
    ost_arena_free(blocks[0]);
    ost_arena_free(blocks[1]);
}

/* Blocking and in place. The sizes take the fast path or the zero-copy one, which now and then a
 * rank cannot use. */
static void run_in_place(ost_comm *comm, int32_t rank)
{
    enum { MOST = 70000 };
    char *block;
    ost_error error;
    REQUIRE(!ost_arena_allocate(MOST * sizeof(int32_t), &block, &error), error.message);
    int32_t *const tensors[] = {(int32_t *)block, malloc(MOST * sizeof(int32_t))};
    for (int32_t number = 0; number < 12; number++) {
        call made = {.salt = number};
        const size_t count = number % 2 ? MOST - (size_t)number : (size_t)number;
        int32_t *tensor = tensors[number == 5 && rank == 1];
        for (size_t i = 0; i < count; i++)
            tensor[i] = element(&made, rank, i);
        prepare(&made.request, comm, OST_ALL_REDUCE, 0);
        made.request.op.send = made.request.op.recv =
            (ost_span){.data = (char *)tensor, .count = count};
        REQUIRE(!ost_run(&made.request, WAITER, &error), error.message);
        for (size_t i = 0; i < count; i++)
            REQUIRE(tensor[i] == due(&made, i), "in place");
    }
    ost_arena_free(block);
    free(tensors[1]);
}

/* Rank 0 reads the others' records while they fail. */
static void run_failures(ost_comm *const comms[2], int32_t rank)
{
    call made = {0};
    ost_error error;
    pthread_barrier_wait(&all);
    if (rank > 0) {
        post(&made, comms[0], OST_ALL_REDUCE, 0, 1);
        REQUIRE(finish(&made, 100 * OST_MILLISECOND, &error) == OST_ERR_TIMEOUT, "");
    }
    for (int32_t other = 0; rank == 0 && other < size; other++) {
        const ost_record *record = ost_peers_record(comms[0]->job->peers, other);
        for (char path[PATH_MAX]; other && !record->unrecovered_failure; ost_sleep(OST_MILLISECOND))
            REQUIRE(ost_record_write(record, ".", "request", path), path);
    }
    pthread_barrier_wait(&all);
    post(&made, comms[1], OST_ALL_REDUCE, 0, rank ? 1 : 2);
    REQUIRE(finish(&made, OST_FOREVER, &error) == OST_ERR_MISMATCH, "");
}

static void *play(void *argument)
{
    const int32_t rank = *(const int32_t *)argument;
    ost_comm *comms[2] = {join(rank, size, (ost_bootstrap_params){0})};
    ost_job *job = comms[0]->job;
    ost_error error;
    REQUIRE(!ost_comm_acquire(job, 1, &comms[0]->members, &comms[1], &error) &&
                !ost_progress_start(&job->progress, &error),
            error.message);
    run_program(comms, rank);
    run_shared(comms[1], rank);
    run_in_place(comms[0], rank);
    run_failures(comms, rank);
    ost_comm_release(comms[1]);
    leave(comms[0]);
    return NULL;
}

int main(int count, char **arguments)
{
    REQUIRE(count == 4, "threads RANKS CALLS SEED");
    size = (int32_t)strtol(arguments[1], NULL, 10);
    call_count = strtol(arguments[2], NULL, 10);
    seed = strtoull(arguments[3], NULL, 10);
    REQUIRE(size >= 2 && size <= MOST_RANKS, "");
    pthread_barrier_init(&all, NULL, (unsigned)size);
    pthread_t threads[MOST_RANKS];
    int32_t ranks[MOST_RANKS];
    for (int32_t rank = 0; rank < size; rank++) {
        ranks[rank] = rank;
        REQUIRE(!pthread_create(&threads[rank], NULL, play, &ranks[rank]), "");
    }
    for (int32_t rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
    printf("%ld calls on %d ranks\n", call_count, size);
    return 0;
}
