/* What the stages tell each other on the control group: their schedules before a step, that they
 * have finished after it, and the exception that ends it early. */
#include "python/strategy/pipeline_step.h"

#include "comm/failure.h"
#include "comm/submit.h"
#include "op/blame.h"
#include "python/collectives/entry.h"
#include "python/errors.h"

enum { KIND, MICRO_BATCHES, CHUNKS, DIRECTIONS, TERM_COUNT };

typedef struct {
    char text[240];
} exception_text;

/* What a stage says before a step. */
typedef struct {
    int32_t terms[TERM_COUNT];
    exception_text refusal; /* empty unless it has refused its arguments */
} proposal;

/* As in "ValueError: the first line of its message". No exception may be pending. */
static exception_text summarise(PyObject *exception)
{
    PyObject *message = PyObject_Str(exception);
    const char *text = message ? PyUnicode_AsUTF8(message) : NULL;
    PyErr_Clear();
    exception_text summary = {""};
    ost_text_append(summary.text, sizeof summary.text, "%s%s%s", ost_py_class_name(exception),
                    text && *text ? ": " : "", text ? text : "");
    Py_XDECREF(message);
    summary.text[strcspn(summary.text, "\n")] = '\0';
    for (char *at = summary.text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
    return summary;
}

/* Makes `earlier` the context of the pending exception, and takes over the reference. */
static void set_context(PyObject *earlier)
{
    PyObject *pending = ost_py_take_exception();
    PyException_SetContext(pending, earlier);
    ost_py_restore_exception(pending);
}

static int32_t rank_of(const ost_py_step *step, int32_t stage)
{
    return ost_ranks_at(&step->control->comm->members, stage);
}

/* Returns a bytearray of every stage's `size` bytes. Where no backend carries CPU tensors they go
 * as objects do, through the store or the GPU. */
static PyObject *gather(const ost_py_step *step, const void *own, Py_ssize_t size)
{
    const int as_tensors = ost_py_carries_cpu_tensors(step->control);
    if (as_tensors < 0)
        return NULL;
    ost_comm *comm = step->control->comm;
    comm->borrows_device = !as_tensors;
    PyObject *sent = PyByteArray_FromStringAndSize(own, size);
    PyObject *all = sent ? PyByteArray_FromStringAndSize(NULL, size * comm->members.size) : NULL;
    const ost_py_call call = {
        .method = as_tensors ? OST_ALL_GATHER : OST_ALL_GATHER_OBJECT, .tensor = sent, .out = all};
    PyObject *none = all ? ost_py_run((PyObject *)step->control, &call) : NULL;
    if (!none)
        Py_CLEAR(all);
    Py_XDECREF(none);
    Py_XDECREF(sent);
    return all;
}

typedef struct {
    const ost_py_step *step;
    const proposal *all;
    int term;
} ballot;

static ost_vote read_vote(const void *context, int32_t stage)
{
    const ballot *votes = context;
    return (ost_vote){rank_of(votes->step, stage), (uint64_t)votes->all[stage].terms[votes->term]};
}

static void append_term(ost_error *error, int term, int32_t value)
{
    if (term == KIND)
        ost_error_append(error, "'%s'", ost_pipeline_kind_name((ost_pipeline_kind)value));
    else if (term == DIRECTIONS)
        ost_error_append(error, value == 1 ? "none" : "them");
    else
        ost_error_append(error, "%d", value);
}

/* Names each run of stages that agree. */
static ost_status compare_term(const ballot *votes, int32_t stages, ost_error *error)
{
    static const char *const SUBJECTS[] = {[KIND] = "the schedule",
                                           [MICRO_BATCHES] = "the number of micro-batches",
                                           [CHUNKS] = "the number of chunks",
                                           [DIRECTIONS] = "whether to run backward passes"};
    ost_error_set(error, OST_ERR_MISMATCH, "the stages disagree on %s", SUBJECTS[votes->term]);
    ost_blame_minority(stages, read_vote, votes, error);
    if (error->culprit_count == 0)
        return OST_OK;
    for (int32_t first = 0, last = 0; first < stages; first = ++last) {
        const int32_t value = votes->all[first].terms[votes->term];
        while (last + 1 < stages && votes->all[last + 1].terms[votes->term] == value)
            last++;
        ost_error_append(error, first ? "; " : ": ");
        ost_error_append(error, first == last ? "stage %d has " : "stages %d to ", first);
        if (first != last)
            ost_error_append(error, "%d have ", last);
        append_term(error, votes->term, value);
    }
    return OST_ERR_MISMATCH;
}

static ost_status compare(const ost_py_step *step, const proposal *all, ost_error *error)
{
    const int32_t stages = step->pipeline.stages;
    ost_status status = OST_OK;
    for (int32_t stage = 0; stage < stages; stage++) {
        const exception_text *refusal = &all[stage].refusal;
        if (!*refusal->text)
            continue;
        if (status == OST_OK)
            status =
                ost_fail(error, OST_ERR_MISMATCH, "stage %d (rank %d) refused the step: %.*s",
                         stage, rank_of(step, stage), (int)sizeof refusal->text, refusal->text);
        ost_error_blame(error, rank_of(step, stage));
    }
    for (int term = 0; status == OST_OK && term < TERM_COUNT; term++)
        status = compare_term(&(ballot){step, all, term}, stages, error);
    if (status != OST_OK) {
        ost_error_sort_culprits(error);
        ost_error_prefix_group(step->control->comm, step->control->label, "run", error);
    }
    return status;
}

int ost_py_step_begin(const ost_py_step *step)
{
    proposal own = {.terms = {[KIND] = (int32_t)step->pipeline.kind,
                              [MICRO_BATCHES] = step->pipeline.micro_batches,
                              [CHUNKS] = step->pipeline.chunks,
                              [DIRECTIONS] = step->directions}};
    PyObject *refusal = ost_py_take_exception();
    if (refusal)
        own.refusal = summarise(refusal);
    PyObject *all = gather(step, &own, sizeof own);
    if (!all) {
        ost_py_step_abort(step);
        if (refusal)
            set_context(refusal);
        return -1;
    }
    ost_error error;
    if (refusal)
        ost_py_restore_exception(refusal);
    const int result =
        refusal ? -1
                : ost_py_check(compare(step, (const proposal *)PyByteArray_AS_STRING(all), &error),
                               &error);
    Py_DECREF(all);
    return result;
}

int ost_py_step_end(const ost_py_step *step, ost_header_item *result)
{
    const uint8_t own[] = {result->is_present, result->on_device, (uint8_t)result->type};
    PyObject *all = gather(step, own, sizeof own);
    if (!all)
        return -1;
    const uint8_t *last =
        (const uint8_t *)PyByteArray_AsString(all) + PyByteArray_Size(all) - sizeof own;
    *result = (ost_header_item){.is_present = last[0], .on_device = last[1], .type = last[2]};
    Py_DECREF(all);
    return 0;
}

static void describe_own_exception(const ost_py_step *step, PyObject *exception, ost_error *cause)
{
    ost_error_set(cause, OST_ERR_PEER_LOST, "stage %d (rank %d) ended the step", step->stage,
                  rank_of(step, step->stage));
    if (step->is_in_pass)
        ost_error_append(cause, " in the %s pass of micro-batch %d",
                         ost_direction_name(step->pass.direction), step->pass.micro_batch);
    if (step->is_in_pass && step->pipeline.chunks > 1)
        ost_error_append(cause, ", chunk %d", step->pass.chunk);
    ost_error_append(cause, ": %s", summarise(exception).text);
    ost_error_blame(cause, rank_of(step, step->stage));
}

/* A stage passes on a failure that has reached it, even if its own pass has raised, which may have
 * read an aborted receive. The control group hears first, so it knows where the failure began. */
void ost_py_step_abort(const ost_py_step *step)
{
    ost_py_group *groups[1 + OST_LINK_COUNT] = {step->control};
    for (int link = 0; link < OST_LINK_COUNT; link++)
        groups[1 + link] = step->links[link].group;
    PyObject *exception = ost_py_take_exception();
    ost_error cause, other;
    bool is_found = false, has_others = false;
    for (size_t i = 0; i < OST_LENGTH(groups); i++) {
        if (!is_found)
            is_found = ost_find_cause(groups[i]->comm, &cause);
        else if (ost_find_cause(groups[i]->comm, &other))
            has_others |= strcmp(cause.message, other.message) != 0;
    }
    if (!is_found)
        describe_own_exception(step, exception, &cause);
    cause.names_call = true;
    for (size_t i = 0; i < OST_LENGTH(groups); i++)
        ost_abort_with(groups[i]->comm, &cause);
    /* A batch that fails on a device takes its other links with it, and the exception may be that
     * of one of those. */
    if (has_others && !step->is_in_pass &&
        PyErr_GivenExceptionMatches(exception, PyExc_RuntimeError)) {
        ost_error_prefix_group(step->control->comm, step->control->label, "run", &cause);
        ost_py_raise(&cause);
        set_context(exception);
    } else {
        ost_py_restore_exception(exception);
    }
}
