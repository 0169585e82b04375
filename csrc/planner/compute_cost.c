/* Models the kernels of a transformer. Values have 2 bytes and dropout's masks 1. Every count of
 * bytes below is the sum of what the named kernels read and write. The blocks count the launches of
 * their forward pass, and `layer` those of all passes. */
#include "planner/compute_cost.h"

/* One rank's share of a micro-batch, in elements. */
typedef struct {
    const ost_problem *problem;
    const ost_config *config;
    double tokens;
    double states; /* between the two halves of a layer, where mp repeats the work or cuts tokens */
    double queries, keys, values, outputs; /* widths */
    double scores;
} extents;

static void add_split_matmul(ost_module_cost *sum, const extents *size, double in, double out)
{
    const ost_matmul matmul = {.rows = size->tokens, .in = in, .out = out, .is_split = true};
    ost_module_add_matmul(sum, size->problem, matmul);
}

/* Adds a part whose activations selective recomputation drops. */
static void add_recomputable(ost_module_cost *sum, const extents *size, ost_module_cost part)
{
    if (size->config->recompute == OST_RECOMPUTE_SELECTIVE) {
        part.recompute = part.forward;
        part.launches *= 4.0 / 3;
        part.temporary_bytes = part.activation_bytes;
        part.activation_bytes = 0;
    }
    ost_module_add(sum, &part, 1);
}

/* The softmax costs the same for any head, and takes about half of the time at a width of 128. */
static double effective_width(double width)
{
    return width < 128 ? (width + 128) / 2 : width;
}

/* With cp, a kernel runs for each rank's keys, and its result is merged into the others'. */
static ost_module_cost flash_attention(const extents *size)
{
    const ost_problem *problem = size->problem;
    const double steps = size->config->cp, efficiency = problem->constants.attention_efficiency;
    const double by_keys = 2 * size->scores * effective_width(problem->model.head_dim) / steps;
    const double by_values =
        2 * size->scores * effective_width(ost_model_value_dim(&problem->model)) / steps;
    const double bytes =
        2 * size->tokens * (size->queries + size->keys + size->values + size->outputs);
    /* Its backward pass computes the scores again, so it has five matmuls. */
    ost_module_cost cost = {
        .forward = steps * ost_kernel_seconds(problem, by_keys + by_values, efficiency, bytes),
        .backward =
            steps * ost_kernel_seconds(problem, 3 * by_keys + 2 * by_values, efficiency, 2 * bytes),
        .launches = 2 * steps - 1,
        .kv_rings = 3,
    };
    const double merges = 6 * (steps - 1) * size->tokens;
    ost_module_add_traffic(&cost, problem, merges * size->outputs,
                           merges * (size->queries + size->keys + size->values));
    cost.attention_seconds = cost.forward + cost.backward;
    return cost;
}

static ost_module_cost attention_with_stored_scores(const extents *size)
{
    const ost_problem *problem = size->problem;
    const ost_model *model = &problem->model;
    const double flops = size->scores * (model->head_dim + ost_model_value_dim(model));
    const double matmuls =
        2 *
        ost_kernel_seconds(problem, flops, problem->constants.matmul_efficiency, 2 * size->scores);
    const double dropout = model->dropout ? 5 : 0, softmax = 4, softmax_backward = 6;
    const double heads = size->tokens * size->queries, transpose = 4, transposes_backward = 16;
    ost_module_cost cost = {
        .forward = matmuls,
        .backward = 2 * matmuls,
        .launches = 4 + model->dropout,
        .activation_bytes = (model->dropout ? 5 : 2) * size->scores,
    };
    ost_module_add_traffic(&cost, problem, (softmax + dropout) * size->scores + transpose * heads,
                           (softmax_backward + dropout) * size->scores +
                               transposes_backward * heads);
    return cost;
}

/* The matmuls that give the queries, keys and values, and the rotation of the first two. */
static void add_projections(ost_module_cost *sum, const extents *size)
{
    const ost_problem *problem = size->problem;
    const ost_model *model = &problem->model;
    const double hidden = model->hidden, all = size->queries + size->keys + size->values;
    const double rotary = model->positions ? 0 : 4 * size->tokens * (size->queries + size->keys);
    ost_module_cost part = {.launches = model->positions ? 0 : 2,
                            .activation_bytes = 2 * size->tokens * all};
    ost_module_add_traffic(&part, problem, rotary, rotary);
    if (!model->kv_rank) {
        add_split_matmul(&part, size, hidden, all);
        ost_module_add(sum, &part, 1);
        return;
    }
    const double rows = size->states / hidden;
    const double latent = model->q_rank + model->kv_rank + model->rope_dim;
    const double shared = size->keys * model->rope_dim / model->head_dim;
    ost_module_add_matmul(sum, problem, (ost_matmul){.rows = rows, .in = hidden, .out = latent});
    ost_module_add_traffic(sum, problem, 4 * rows * latent, 6 * rows * latent); /* Their norms. */
    sum->activation_bytes += 4 * rows * latent;
    sum->launches += 2;
    add_split_matmul(&part, size, model->q_rank ? model->q_rank : hidden, size->queries);
    add_split_matmul(&part, size, model->kv_rank, size->keys - shared + size->values);
    add_recomputable(sum, size, part);
}

/* Attention, and the norms, dropouts and residual additions of both halves of a layer. */
static ost_module_cost attention_block(const extents *size)
{
    const ost_model *model = &size->problem->model;
    const double masks = model->dropout ? 2 : 0, norms = 8, residuals = 12;
    ost_module_cost cost = {
        .launches = 4 + masks + (model->biases ? 4 : 0),
        .all_reduces = 2,
        .parameters = ost_model_attention_parameters(model, size->config->mp),
        /* The inputs of both norms and of the matmuls after them, and attention's output. */
        .activation_bytes = (8 + masks) * size->states + 2 * size->tokens * size->outputs,
    };
    ost_module_add_traffic(&cost, size->problem, (norms + residuals + masks) * size->states,
                           (1.5 * norms + residuals + 5 * masks) * size->states);
    add_projections(&cost, size);
    add_split_matmul(&cost, size, size->outputs, model->hidden);
    if (model->flash_attention) {
        const ost_module_cost core = flash_attention(size);
        ost_module_add(&cost, &core, 1);
    } else {
        add_recomputable(&cost, size, attention_with_stored_scores(size));
    }
    return cost;
}

/* The function between a feed-forward block's matmuls, with `inner` results. It keeps those. */
static ost_module_cost activation(const ost_problem *problem, double inner)
{
    const double branches = problem->model.gated ? 2 : 1;
    ost_module_cost cost = {.launches = branches, .activation_bytes = 2 * inner};
    ost_module_add_traffic(&cost, problem, (2 * branches + 2) * inner, (4 * branches + 2) * inner);
    return cost;
}

static ost_module_cost ffn_block(const extents *size, int32_t width)
{
    if (!width)
        return (ost_module_cost){0};
    const ost_model *model = &size->problem->model;
    const double branches = model->gated ? 2 : 1, inner = (double)width / size->config->mp;
    ost_module_cost cost = activation(size->problem, size->tokens * inner);
    cost.all_reduces = 2;
    cost.parameters = ost_model_ffn_parameters(model, width, size->config->mp);
    cost.activation_bytes += 2 * branches * size->tokens * inner;
    add_split_matmul(&cost, size, model->hidden, branches * inner);
    add_split_matmul(&cost, size, inner, model->hidden);
    return cost;
}

/* The ranks of mp route different tokens, and the ranks of etp gather each other's. */
static ost_module_cost expert_block(const extents *size)
{
    const ost_problem *problem = size->problem;
    const ost_model *model = &problem->model;
    const ost_config *config = size->config;
    const double hidden = model->hidden, routed = size->tokens / config->mp;
    const double rows =
        routed * model->experts_per_token * config->etp * (config->ep > 1 ? problem->imbalance : 1);
    const double branches = model->gated ? 2 : 1, experts = (double)model->experts / config->ep;
    const double inner = (double)model->expert_hidden / config->etp;

    ost_module_cost cost = ffn_block(size, model->shared_hidden);
    if (!model->shared_hidden && !config->sequence_parallel)
        cost.all_reduces = 1; /* It gathers the results, and the input's gradient. */
    cost.dispatches = 2;
    cost.parameters += hidden * model->experts;
    cost.expert_parameters =
        experts * ost_model_ffn_parameters(model, model->expert_hidden, config->etp);
    cost.activation_bytes += 2 * rows * (hidden + branches * inner);
    const ost_matmul router = {routed, hidden, model->experts, .stays_16_bit = true};
    ost_module_add_matmul(&cost, problem, router);
    ost_module_add_matmul(&cost, problem,
                          (ost_matmul){rows, hidden, branches * inner, .experts = experts});
    ost_module_add_matmul(&cost, problem, (ost_matmul){rows, inner, hidden, .experts = experts});
    add_recomputable(&cost, size, activation(problem, rows * inner));
    /* Tokens are sorted by rank and then by expert, and both sorts are undone. */
    const double sorts = (config->ep * config->etp > 1 ? 12 : 4) * rows * hidden;
    /* An expert's last bias is scaled by each token's 32-bit weight, which takes four passes. */
    const double biases = model->biases ? rows * (2 * branches * inner + 28 * hidden) : 0;
    ost_module_add_traffic(&cost, problem, sorts + biases, sorts + biases);
    return cost;
}

static ost_module_cost layer(const extents *size, const ost_module_cost *attention,
                             const ost_module_cost *ffn)
{
    ost_module_cost whole = *attention;
    ost_module_add(&whole, ffn, 1);
    if (size->config->recompute != OST_RECOMPUTE_FULL) {
        whole.launches *= 3;
        return whole;
    }
    whole.recompute = whole.forward;
    whole.launches *= 4;
    whole.split_seconds *= 4.0 / 3;
    whole.attention_seconds *= 4.0 / 3;
    whole.kv_rings *= 4.0 / 3;
    whole.all_reduces *= 1.5;
    whole.dispatches *= 1.5;
    whole.temporary_bytes = whole.activation_bytes;
    whole.activation_bytes = 2 * size->states;
    return whole;
}

static ost_module_cost embedding(const extents *size)
{
    const ost_model *model = &size->problem->model;
    const double table = ost_model_table_parameters(model, size->config->mp);
    const double states = size->tokens * model->hidden, lookup = 4, scatter = 10;
    const double zeroing = 2, accumulation = 2 + 2 * OST_GRADIENT_BYTES;
    ost_module_cost cost = {
        .all_reduces = 1,
        .parameters = table + (double)model->positions * model->hidden,
    };
    ost_module_add_traffic(&cost, size->problem, lookup * states,
                           scatter * states + (zeroing + accumulation) * table);
    return cost;
}

static ost_module_cost logits_and_loss(const extents *size)
{
    const ost_problem *problem = size->problem;
    const ost_model *model = &problem->model;
    const double words = ost_model_table_parameters(model, size->config->mp) / model->hidden;
    const double logits = size->tokens * words;
    /* A fused loss works in place. Another works in 32 bits: it widens, takes the maximum,
     * subtracts, exponentiates, sums and divides; and then scales and narrows. */
    const double loss = problem->fused ? 6 : 6 + 4 + 8 + 8 + 4 + 8;
    const double loss_backward = problem->fused ? 4 : 8 + 6;
    ost_module_cost cost = {
        .all_reduces = 1,
        .temporary_bytes = 4 * size->states + (problem->fused ? 2 : 2 + 4) * logits,
    };
    ost_module_add_matmul(&cost, problem,
                          (ost_matmul){size->tokens, model->hidden, words, .stays_16_bit = true});
    ost_module_add_traffic(&cost, problem, loss * logits, loss_backward * logits);
    cost.launches = 0; /* The CPU is ahead by then. */
    return cost;
}

static ost_module_cost head(const extents *size, const ost_module_cost *last_layer)
{
    const ost_model *model = &size->problem->model;
    const ost_config *config = size->config;
    const double hidden = model->hidden;
    ost_module_cost cost = logits_and_loss(size);
    if (model->mtp_layers) {
        ost_module_cost prediction = cost;
        ost_module_add(&prediction, last_layer, 1);
        add_split_matmul(&prediction, size, 2 * hidden, hidden / config->mp);
        prediction.parameters += 2 * hidden * hidden / config->mp;
        ost_module_add(&cost, &prediction, model->mtp_layers);
    }
    /* A later stage has its own copy of the embedding, if it is tied or predictions look it up. */
    const int32_t tables =
        !model->tied_embeddings + (config->pp > 1 && (model->tied_embeddings || model->mtp_layers));
    cost.parameters +=
        tables * ost_model_table_parameters(model, config->mp) + ost_model_norm_parameters(model);
    return cost;
}

ost_compute_cost ost_compute_cost_of(const ost_problem *problem, const ost_config *config)
{
    const ost_model *model = &problem->model;
    const double mp = config->mp, value_dim = ost_model_value_dim(model);
    const double tokens = (double)config->micro_batch * model->seq_len / config->cp;
    const extents size = {
        .problem = problem,
        .config = config,
        .tokens = tokens,
        .states = tokens * model->hidden / (config->sequence_parallel ? mp : 1),
        .queries = model->heads / mp * model->head_dim,
        .keys = model->kv_heads / mp * model->head_dim,
        .values = model->kv_heads / mp * value_dim,
        .outputs = model->heads / mp * value_dim,
        .scores = tokens * (model->heads / mp) * ost_model_keys_per_query(model),
    };
    const ost_module_cost attention = attention_block(&size);
    const ost_module_cost ffn = ffn_block(&size, model->ffn_hidden);
    ost_compute_cost cost = {
        .embedding = embedding(&size),
        .dense = layer(&size, &attention, &ffn),
        .tokens = tokens,
        .hidden_bytes = 2 * tokens * model->hidden,
        .kv_bytes = 2 * tokens * (size.keys + size.values),
    };
    const double share = ost_model_expert_share(model);
    ost_module_add(&cost.layer, &cost.dense, 1 - share);
    if (model->experts) {
        const ost_module_cost experts = expert_block(&size);
        const ost_module_cost sparse = layer(&size, &attention, &experts);
        ost_module_add(&cost.layer, &sparse, share);
        cost.layer.temporary_bytes = sparse.temporary_bytes;
    }
    if (!model->dense_layers)
        cost.dense = cost.layer;
    cost.head = head(&size, &cost.layer);
    return cost;
}
