/* Models the kernels of a transformer. Values have 2 bytes and dropout's masks 1. Every count of
 * bytes below is the sum of what the named kernels read and write. */
#include "planner/compute_cost.h"

/* Adding a 16-bit gradient to the 32-bit one. */
enum { ACCUMULATION_BYTES = 2 + 4 + 4 };

/* One rank's share of a micro-batch, in elements. */
typedef struct {
    double tokens;
    double states; /* between the two halves of a layer, where mp repeats the work or cuts tokens */
    double queries, keys, inner; /* widths; the values are as wide as the keys */
    double scores;
} extents;

static double larger(double a, double b)
{
    return a > b ? a : b;
}

double ost_memory_access_seconds(const ost_problem *problem, double bytes)
{
    return bytes / (problem->device.memory_gb_per_s * 1e9 * problem->constants.memory_efficiency);
}

static double kernel_seconds(const ost_problem *problem, double flops, double efficiency,
                             double bytes)
{
    const double peak = problem->device.tflops * 1e12 * problem->device.sustained;
    return problem->constants.matmul_seconds +
           larger(flops / (peak * efficiency), ost_memory_access_seconds(problem, bytes));
}

static double matmul_seconds_of(const ost_problem *problem, double rows, double in, double out)
{
    /* The fastest kernels need rows of whole 16-byte words. */
    const bool is_aligned = (int64_t)in % 8 == 0 && (int64_t)out % 8 == 0;
    const double efficiency =
        is_aligned ? problem->constants.matmul_efficiency : problem->constants.unaligned_efficiency;
    return kernel_seconds(problem, 2 * rows * in * out, efficiency,
                          2 * (rows * in + in * out + rows * out));
}

/* From queries, keys and values to their weighted sum. `activation_bytes` is the scores alone. */
static ost_module_cost attention(const ost_problem *problem, const extents *size)
{
    const ost_model *model = &problem->model;
    const ost_constants *constants = &problem->constants;
    const double flops = 2 * size->scores * model->head_dim; /* of each product */
    if (model->flash_attention) {
        const double bytes = 4 * size->tokens * (size->queries + size->keys);
        const double efficiency = constants->attention_efficiency;
        /* Its backward pass computes the scores again, so it has five matmuls. */
        return (ost_module_cost){.forward = kernel_seconds(problem, 2 * flops, efficiency, bytes),
                                 .backward =
                                     kernel_seconds(problem, 5 * flops, efficiency, 2 * bytes),
                                 .launches = 1};
    }
    const double matmuls =
        2 * kernel_seconds(problem, flops, constants->matmul_efficiency, 2 * size->scores);
    const double dropout = model->dropout ? 5 : 0, softmax = 4, softmax_backward = 6;
    const double heads = size->tokens * size->queries, transpose = 4, transposes_backward = 16;
    return (ost_module_cost){
        .forward = matmuls + ost_memory_access_seconds(problem, (softmax + dropout) * size->scores +
                                                                    transpose * heads),
        .backward = 2 * matmuls +
                    ost_memory_access_seconds(problem, (softmax_backward + dropout) * size->scores +
                                                           transposes_backward * heads),
        .launches = 4 + model->dropout,
        .activation_bytes = (model->dropout ? 5 : 2) * size->scores,
    };
}

/* The rest of a layer: four matmuls, and the norms, activation and additions around them. */
static ost_module_cost around_attention(const ost_problem *problem, const extents *size,
                                        double parameters)
{
    const ost_model *model = &problem->model;
    const double tokens = size->tokens, hidden = model->hidden;
    const double branches = model->gated ? 2 : 1, inner = tokens * size->inner;
    const double matmuls =
        matmul_seconds_of(problem, tokens, hidden, size->queries + 2 * size->keys) +
        matmul_seconds_of(problem, tokens, size->queries, hidden) +
        matmul_seconds_of(problem, tokens, hidden, branches * size->inner) +
        matmul_seconds_of(problem, tokens, size->inner, hidden);

    const double masks = model->dropout ? 2 : 0, norms = 8, residuals = 12;
    const double rotary = model->positions ? 0 : 4 * tokens * (size->queries + size->keys);
    const double forward =
        (norms + residuals + masks) * size->states + rotary + (2 * branches + 2) * inner;
    const double backward = (1.5 * norms + residuals + 5 * masks) * size->states + rotary +
                            (4 * branches + 2) * inner + ACCUMULATION_BYTES * parameters;
    return (ost_module_cost){
        .forward = matmuls + ost_memory_access_seconds(problem, forward),
        .backward = 2 * matmuls + ost_memory_access_seconds(problem, backward),
        /* Matmuls, norms and residuals; the activation; dropouts; biases; rotations. */
        .launches = 8 + branches + masks + (model->biases ? 4 : 0) + (model->positions ? 0 : 2),
        .parameters = parameters,
        /* The inputs of both norms and of the matmuls after them, and all that mp splits. */
        .activation_bytes = (8 + masks) * size->states + 4 * tokens * (size->queries + size->keys) +
                            (2 * branches + 2) * inner,
    };
}

static ost_module_cost layer(const ost_problem *problem, const ost_config *config,
                             const extents *size)
{
    const ost_module_cost core = attention(problem, size);
    ost_module_cost whole =
        around_attention(problem, size, ost_model_layer_parameters(&problem->model, config->mp));
    const double forward_launches = whole.launches + core.launches;
    whole.forward += core.forward;
    whole.backward += core.backward;
    whole.launches = 3 * forward_launches;
    whole.all_reduces = 4;
    if (config->recompute == OST_RECOMPUTE_FULL) {
        whole.recompute = whole.forward;
        whole.launches += forward_launches;
        whole.all_reduces += 2;
        whole.temporary_bytes = whole.activation_bytes + core.activation_bytes;
        whole.activation_bytes = 2 * size->states;
    } else if (config->recompute == OST_RECOMPUTE_SELECTIVE && core.activation_bytes > 0) {
        whole.recompute = core.forward;
        whole.launches += core.launches;
        whole.temporary_bytes = core.activation_bytes;
    } else {
        whole.activation_bytes += core.activation_bytes;
    }
    return whole;
}

static ost_module_cost embedding(const ost_problem *problem, const ost_config *config,
                                 const extents *size)
{
    const ost_model *model = &problem->model;
    const double table = ost_model_table_parameters(model, config->mp);
    const double states = size->tokens * model->hidden, lookup = 4, scatter = 10, zeroing = 2;
    return (ost_module_cost){
        .forward = ost_memory_access_seconds(problem, lookup * states),
        .backward = ost_memory_access_seconds(problem, scatter * states +
                                                           (zeroing + ACCUMULATION_BYTES) * table),
        .all_reduces = 1,
        .parameters = table + (double)model->positions * model->hidden,
    };
}

static ost_module_cost head(const ost_problem *problem, const ost_config *config,
                            const extents *size)
{
    const ost_model *model = &problem->model;
    const double table = ost_model_table_parameters(model, config->mp);
    const double logits = size->tokens * table / model->hidden;
    const double product =
        matmul_seconds_of(problem, size->tokens, model->hidden, table / model->hidden);
    /* In 32 bits: widen, max, subtract, exp, sum and divide; then scale and narrow. */
    const double loss = 6 + 4 + 8 + 8 + 4 + 8, loss_backward = 8 + 6;
    const bool has_own_table = !model->tied_embeddings || config->pp > 1;
    return (ost_module_cost){
        .forward = product + ost_memory_access_seconds(problem, loss * logits),
        .backward = 2 * product + ost_memory_access_seconds(
                                      problem, loss_backward * logits + ACCUMULATION_BYTES * table),
        .all_reduces = 1,
        .parameters = (has_own_table ? table : 0) + ost_model_norm_parameters(model),
        .temporary_bytes = 4 * size->states + (2 + 4) * logits,
    };
}

ost_compute_cost ost_compute_cost_of(const ost_problem *problem, const ost_config *config)
{
    const ost_model *model = &problem->model;
    const double mp = config->mp, tokens = (double)config->micro_batch * model->seq_len;
    const extents size = {
        .tokens = tokens,
        .states = tokens * model->hidden / (config->sequence_parallel ? mp : 1),
        .queries = model->heads / mp * model->head_dim,
        .keys = model->kv_heads / mp * model->head_dim,
        .inner = model->ffn_hidden / mp,
        .scores = tokens * (model->heads / mp) * ost_model_keys_per_query(model),
    };
    return (ost_compute_cost){
        .embedding = embedding(problem, config, &size),
        .layer = layer(problem, config, &size),
        .head = head(problem, config, &size),
        .tokens = tokens,
        .hidden_bytes = 2 * tokens * model->hidden,
    };
}
