#include "record/stack.h"

#include "base/clock.h"
#include "base/thread.h"
#include "record/site.h"

static const int64_t PATIENCE = 500 * OST_MILLISECOND, LIFETIME = 5 * OST_SECOND;
static const int64_t IDLE_SLEEP = 3600 * OST_SECOND;
enum { FRAMES_SHOWN = 8 };

static void answer(const ost_stack_server *server)
{
    ost_stack stack = {0};
    server->take(&stack);
    stack.taken_at = ost_now();
    ost_seqlock_write(&server->slot->stack, &stack);
    server->slot->answered_at = ost_now();
    server->slot->asked_at = 0;
}

static void *serve(void *argument)
{
    const ost_stack_server *server = argument;
    ost_stack_slot *slot = server->slot;
    for (uint32_t armed; armed = ost_bell_arm(&slot->bell), slot->is_served;) {
        if (slot->asked_at)
            answer(server);
        else
            ost_bell_sleep(&slot->bell, armed, IDLE_SLEEP);
    }
    return NULL;
}

ost_status ost_stack_server_start(ost_stack_server *server, ost_stack_slot *slot,
                                  ost_stack_taker take, ost_error *error)
{
    *server = (ost_stack_server){.slot = slot, .take = take};
    slot->is_served = true;
    const ost_status status = ost_thread_start(&server->thread, "ost-stack", serve, server, error);
    if (status != OST_OK) {
        slot->is_served = false;
        server->slot = NULL;
    }
    return status;
}

void ost_stack_server_stop(ost_stack_server *server)
{
    if (!server->slot)
        return;
    server->slot->is_served = false;
    ost_bell_ring(&server->slot->bell);
    pthread_join(server->thread, NULL);
    server->slot = NULL;
}

bool ost_stack_is_overdue(const ost_stack_slot *slot)
{
    const int64_t asked_at = slot->asked_at;
    return slot->is_served && asked_at && ost_now() - asked_at >= PATIENCE;
}

bool ost_stack_ask(ost_stack_slot *slot, int64_t since)
{
    if (!slot->is_served || slot->answered_at > since)
        return false;
    atomic_compare_exchange_strong(&slot->asked_at, &(int64_t){0}, ost_now());
    ost_bell_ring(&slot->bell);
    return !ost_stack_is_overdue(slot);
}

void ost_stack_await(ost_stack_slot *slot)
{
    for (const int64_t since = ost_now(); ost_stack_ask(slot, since);)
        ost_sleep(OST_MILLISECOND / 4);
}

bool ost_stack_read(const ost_stack_slot *slot, ost_stack *stack)
{
    return ost_seqlock_read(&slot->stack, stack) && stack->depth > 0 &&
           ost_now() - stack->taken_at < LIFETIME;
}

static bool is_shown(const ost_stack *stack, int32_t i)
{
    bool has_users = false;
    for (int32_t k = 0; k < stack->depth; k++)
        has_users |= stack->frames[k].is_users;
    return i == 0 || stack->depth <= FRAMES_SHOWN || !has_users || stack->frames[i].is_users ||
           (i + 1 < stack->depth && stack->frames[i + 1].is_users);
}

void ost_stack_describe(const ost_stack *stack, char *text, size_t capacity)
{
    for (int32_t i = 0, shown = 0; i < stack->depth && shown < FRAMES_SHOWN; i++) {
        if (!is_shown(stack, i))
            continue;
        const ost_stack_frame *frame = &stack->frames[i];
        ost_text_append(text, capacity, "%s", shown++ ? ", from " : "");
        ost_line_describe(frame->path, frame->line, text, capacity);
        ost_text_append(text, capacity, " in %s", frame->function);
    }
}
