/* Checks a model's sizes, and counts its parameters and FLOPs. */
#include "planner/model.h"

#define REFUSE(...) ost_fail(error, OST_ERR_VALUE, __VA_ARGS__)

static ost_status resolve_experts(ost_model *model, ost_error *error)
{
    if (!model->experts) {
        if (model->experts_per_token || model->expert_hidden || model->shared_hidden ||
            model->dense_layers || model->later_dense_layers)
            return REFUSE("experts_per_token, expert_hidden, shared_hidden and the numbers of "
                          "dense layers need experts, but experts is 0");
        return OST_OK;
    }
    if (model->experts_per_token < 1 || model->experts_per_token > model->experts)
        return REFUSE("experts_per_token must be from 1 to experts (%d), not %d", model->experts,
                      model->experts_per_token);
    if (model->dense_layers + model->later_dense_layers >= model->layers)
        return REFUSE("%d of the %d layers are dense, which leaves none for the experts",
                      model->dense_layers + model->later_dense_layers, model->layers);
    if (!model->expert_hidden)
        model->expert_hidden = model->ffn_hidden;
    return OST_OK;
}

static ost_status check_attention(const ost_model *model, ost_error *error)
{
    if (model->heads % model->kv_heads)
        return REFUSE("heads (%d) is not divisible by kv_heads (%d)", model->heads,
                      model->kv_heads);
    if (model->positions && model->positions < model->seq_len)
        return REFUSE("seq_len is %d, but the model has only %d positions", model->seq_len,
                      model->positions);
    if (model->full_layers > model->layers)
        return REFUSE("full_layers is %d, but layers is %d", model->full_layers, model->layers);
    if (!model->kv_rank && (model->q_rank || model->rope_dim))
        return REFUSE("q_rank and rope_dim belong to latent attention, but kv_rank is 0");
    if (model->kv_rank && model->kv_heads != model->heads)
        return REFUSE("latent attention has a key for each of the %d heads, but kv_heads is %d",
                      model->heads, model->kv_heads);
    if (model->rope_dim > model->head_dim)
        return REFUSE("rope_dim (%d) is a part of head_dim, which is only %d", model->rope_dim,
                      model->head_dim);
    return OST_OK;
}

ost_status ost_model_resolve(ost_model *model, ost_error *error)
{
    if (!model->head_dim && model->hidden % model->heads)
        return REFUSE("hidden (%d) is not divisible by heads (%d), and no head_dim is given",
                      model->hidden, model->heads);
    if (!model->ffn_hidden)
        model->ffn_hidden =
            model->dense_layers + model->later_dense_layers ? 0 : model->expert_hidden;
    if (!model->ffn_hidden && model->gated)
        return REFUSE("a gated feed-forward layer has no usual width, so give ffn_hidden");
    if (!model->head_dim)
        model->head_dim = model->hidden / model->heads;
    if (!model->kv_heads)
        model->kv_heads = model->heads;
    if (!model->ffn_hidden)
        model->ffn_hidden = 4 * model->hidden;
    OST_TRY(check_attention(model, error));
    return resolve_experts(model, error);
}

double ost_model_expert_share(const ost_model *model)
{
    const double later = model->layers - model->dense_layers;
    return model->experts ? (later - model->later_dense_layers) / later : 0;
}

double ost_model_norm_parameters(const ost_model *model)
{
    return (model->biases ? 2.0 : 1.0) * model->hidden;
}

static double attention_matrices(const ost_model *model, int32_t mp)
{
    const double heads = model->heads, hidden = model->hidden, value = ost_model_value_dim(model);
    const double queries = heads * model->head_dim, output = heads * value * hidden;
    if (!model->kv_rank)
        return (hidden * (queries + model->kv_heads * (model->head_dim + value)) + output) / mp;
    /* Every rank holds the projections to the latent vectors whole. */
    const double down = hidden * (model->q_rank + model->kv_rank + model->rope_dim);
    const double up = (model->q_rank ? model->q_rank : hidden) * queries +
                      model->kv_rank * heads * (model->head_dim - model->rope_dim + value);
    return down + (up + output) / mp;
}

double ost_model_attention_parameters(const ost_model *model, int32_t mp)
{
    const double outputs = (double)(model->heads + model->kv_heads) * model->head_dim +
                           model->kv_heads * ost_model_value_dim(model);
    const double biases = model->biases ? outputs / mp + model->hidden : 0;
    return attention_matrices(model, mp) + biases + model->q_rank + model->kv_rank +
           2 * ost_model_norm_parameters(model);
}

static double ffn_matrices(const ost_model *model, int32_t width)
{
    return (model->gated ? 3.0 : 2.0) * width * model->hidden;
}

double ost_model_ffn_parameters(const ost_model *model, int32_t width, int32_t mp)
{
    const double biases = (model->gated ? 2.0 : 1.0) * width / mp + model->hidden;
    return ffn_matrices(model, width) / mp + (model->biases && width ? biases : 0);
}

double ost_model_table_parameters(const ost_model *model, int32_t mp)
{
    const int32_t rows = mp == 1 ? model->vocab : (model->vocab + 8 * mp - 1) / (8 * mp) * 8;
    return (double)rows * model->hidden;
}

/* A sum over all layers, given the amounts in attention and in the two kinds of feed-forward block.
 * A layer of multi-token prediction is like the last layer, after a projection of two states. */
static double over_layers(const ost_model *model, double attention, double dense, double sparse)
{
    const double hidden = model->hidden, router = hidden * model->experts;
    const int32_t routed =
        model->experts ? model->layers - model->dense_layers - model->later_dense_layers : 0;
    const double later =
        attention + dense + ost_model_expert_share(model) * (sparse + router - dense);
    return model->layers * (attention + dense) + routed * (sparse + router - dense) +
           model->mtp_layers * (later + 2 * hidden * hidden);
}

double ost_model_parameters(const ost_model *model, int32_t experts)
{
    const double sparse = experts * ost_model_ffn_parameters(model, model->expert_hidden, 1) +
                          ost_model_ffn_parameters(model, model->shared_hidden, 1);
    return over_layers(model, ost_model_attention_parameters(model, 1),
                       ost_model_ffn_parameters(model, model->ffn_hidden, 1), sparse) +
           (model->tied_embeddings ? 1 : 2) * ost_model_table_parameters(model, 1) +
           (double)model->positions * model->hidden + ost_model_norm_parameters(model);
}

double ost_model_keys_per_query(const ost_model *model)
{
    const double length = model->seq_len, window = model->window;
    if (!model->flash_attention)
        return length;
    if (!model->window || window >= length)
        return length / 2;
    const double local = model->chunked ? window / 2 : window - window * window / (2 * length);
    return local + (length / 2 - local) * model->full_layers / model->layers;
}

double ost_model_flops_per_token(const ost_model *model)
{
    const double scores = ost_model_keys_per_query(model) * model->heads *
                          (model->head_dim + ost_model_value_dim(model));
    const double sparse = model->experts_per_token * ffn_matrices(model, model->expert_hidden) +
                          ffn_matrices(model, model->shared_hidden);
    return 6 * (over_layers(model, attention_matrices(model, 1) + scores,
                            ffn_matrices(model, model->ffn_hidden), sparse) +
                (1 + model->mtp_layers) * ost_model_table_parameters(model, 1));
}
