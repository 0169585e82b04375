#include "planner/estimate.h"

static ost_status check_cut(const ost_problem *problem, const ost_choice *choice,
                            const ost_cut *cut, ost_error *error)
{
    if (cut->stages != choice->pp)
        return ost_fail(error, OST_ERR_STRATEGY, "stage_layers has %d entries, but pp is %d",
                        cut->stages, choice->pp);
    int32_t layers = 0;
    for (int32_t stage = 0; stage < cut->stages; stage++) {
        if (choice->interleave > 1 && cut->layers[stage] != cut->layers[0])
            return ost_fail(error, OST_ERR_STRATEGY, "interleave needs equal stage_layers");
        layers += cut->layers[stage];
    }
    if (layers != problem->model.layers)
        return ost_fail(error, OST_ERR_STRATEGY, "stage_layers adds up to %d, but layers is %d",
                        layers, problem->model.layers);
    return OST_OK;
}

ost_status ost_estimate_of(const ost_problem *problem, const ost_choice *choice, ost_cut *cut,
                           ost_estimate *estimate, ost_error *error)
{
    const ost_model *model = &problem->model;
    OST_TRY(ost_choice_check(problem, choice, error));
    if (!cut->stages)
        ost_cut_evenly(cut, model->layers, choice->pp);
    OST_TRY(check_cut(problem, choice, cut, error));

    const ost_work work = ost_work_of(problem, choice);
    const ost_wires wires = ost_wires_of(problem, choice);
    const ost_timing timing = ost_timing_of(problem, choice, &work, &wires);
    ost_order_queue bytes[OST_PLAN_MAX_LAYERS];
    for (int32_t stage = 0; stage < cut->stages; stage++)
        bytes[stage] = ost_footprint_line(problem, choice, &work, stage);
    int32_t slowest = 0, fullest = 0;
    const double step = ost_cut_cost(cut, ost_timing_cost(&timing), &slowest);
    const double peak = ost_cut_cost(cut, ost_stage_cost_by_lines(bytes), &fullest);
    const double flops = ost_model_flops_per_token(model) * problem->global_batch * model->seq_len;
    *estimate = (ost_estimate){
        .step_seconds = step,
        .memory_bytes = peak,
        .utilisation = flops / (step * problem->cluster.devices * problem->device.tflops * 1e12),
        .fits = peak <= ost_problem_capacity(problem),
        .crosses_hosts = {[OST_PP] = wires.pp.crosses_hosts,
                          [OST_DP] = wires.dp.crosses_hosts,
                          [OST_MP] = wires.mp.crosses_hosts},
        .time = ost_timing_uses(&timing, slowest, cut->layers[slowest], step),
        .memory = ost_footprint_uses(problem, choice, &work, fullest, cut->layers[fullest]),
    };
    return OST_OK;
}
