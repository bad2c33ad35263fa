/* The cost of a step, as `StepCosts` in `estimators/serving/step.py` has it. */

typedef struct {
    Int chunks, tokens, attention_ps, all_tokens, ends;
} PromptTotals;
typedef struct {
    Int step_ps, increase_ps, horizon;
} StepRun;

static inline Int look_up(Sim *sim, Ints table, Int index) {
    if ((uint64_t)index >= (uint64_t)table.count) fail(sim, BEYOND_LOOKUPS);
    return table.at[index];
}

/* The time that a step spends among its data-parallel ranks, as `numpy.interp` computes it. */
static Int cross_dp_ps(const StepLookups *costs, Int all_tokens) {
    const double *sizes = costs->cross_dp_sizes.at, *times_ps = costs->cross_dp_ps.at;
    Int low = 0, high = costs->cross_dp_sizes.count - 1;
    if (all_tokens < sizes[low]) return 0;
    if (all_tokens >= sizes[high]) return (Int)rint(times_ps[high]);
    while (high - low > 1) {
        Int middle = (low + high) / 2;
        *(sizes[middle] <= all_tokens ? &low : &high) = middle;
    }
    double slope = (times_ps[high] - times_ps[low]) / (sizes[high] - sizes[low]);
    return (Int)rint(slope * (all_tokens - sizes[low]) + times_ps[low]);
}

/* The time of attention for `tokens` of a prompt, after `prefix` cached ones. */
static inline Int prefill_attention_ps(Sim *sim, const StepLookups *costs, Int tokens, Int prefix) {
    Int time_ps = look_up(sim, costs->prefill_base_ps, tokens);
    Int row = costs->prefill_base_ps.count;
    const Int *slope = costs->prefill_slopes_ps.at + tokens;
    for (Int knot = 0; knot < costs->knots.count; knot++, slope += row)
        time_ps += (slope[0] - slope[row]) * min(costs->knots.at[knot], prefix);
    return time_ps + *slope * prefix;
}

/* The time of attention for a batch's decodes, and its increase in each next step. */
static inline StepRun decode_attention_ps(Sim *sim, const Pool *pool, const DecodeBatch *batch) {
    const StepLookups *costs = &pool->costs;
    Int decodes = batch->all.count, row = costs->decode_base_ps.count;
    StepRun run = {look_up(sim, costs->decode_base_ps, decodes), 0, UNLIMITED};
    const Int *slope = costs->decode_slopes_ps.at + decodes;
    for (Int knot = 0; knot < costs->knots.count; knot++, slope += row) {
        const Sums *below = &batch->below_knot[knot];
        Int tokens = below->offsets + below->count * batch->clock
                     + (decodes - below->count) * pool->kv_cache.knots.at[knot];
        run.step_ps += (slope[0] - slope[row]) * tokens;
        run.increase_ps += (slope[0] - slope[row]) * below->count;
    }
    Int cached = batch->all.offsets + decodes * batch->clock;
    run.step_ps += *slope * (cached - (Int)(batch->reread_tokens * costs->reread_saving));
    run.increase_ps += *slope * decodes;
    return run;
}

/* The time of a whole step, given the attention times of its decodes and its prompts. */
static inline StepRun step_ps(Sim *sim, const StepLookups *costs, Int decodes, StepRun attention,
                              PromptTotals prompts) {
    Int gpu_ps = prompts.attention_ps, ends = prompts.ends, chunks = prompts.chunks;
    if (chunks && costs->mixed_share) { /* the decodes' cache is read by the prefill kernel */
        Int reading_ps = attention.step_ps - look_up(sim, costs->decode_base_ps, decodes);
        gpu_ps += (Int)(reading_ps * costs->mixed_share);
    }
    if (ends) gpu_ps += look_up(sim, costs->images_ps, ends);
    if (costs->ranks > 1) { /* all ranks wait for the one with the largest share */
        gpu_ps += cross_dp_ps(costs, prompts.all_tokens + decodes * costs->decode_query_len);
        decodes = ceil_div(decodes, costs->ranks);
        ends = ceil_div(ends, costs->ranks);
    }
    Int decode_tokens = decodes * costs->decode_query_len;
    Int tokens = prompts.tokens + decode_tokens, sequences = decodes + chunks;

    gpu_ps += attention.step_ps + look_up(sim, costs->outputs_ps, decode_tokens + ends);
    gpu_ps += chunks ? look_up(sim, costs->prefill_tokens_ps, tokens) + costs->prefill_launch_ps
                     : look_up(sim, costs->decode_tokens_ps, tokens);

    Int host_ps = look_up(sim, costs->host_overlapped_ps, sequences);
    if (tokens > (chunks ? costs->prefill_graph_tokens : costs->decode_graph_tokens)) {
        /* No CUDA graph fits, so the host launches each kernel. */
        host_ps += costs->eager_ps + (decodes ? costs->eager_decode_ps : 0);
        host_ps += chunks ? costs->eager_prefill_ps : 0;
        host_ps += floor_div(tokens - 1, costs->pass_tokens) * costs->eager_pass_ps;
    } else {
        host_ps += chunks ? costs->prefill_pieces_ps : costs->decode_pieces_ps;
    }
    if (ends) host_ps += costs->eager_images_ps;
    host_ps = max(host_ps, decodes * costs->token_ps + prompts.tokens * costs->prompt_token_ps);
    Int serial_ps = look_up(sim, costs->host_serial_ps, sequences);
    if (gpu_ps < host_ps) { /* the host sets the time, until attention has used up the slack */
        Int horizon = (host_ps - gpu_ps) / max(attention.increase_ps, 1) + 1;
        return (StepRun){host_ps + serial_ps, 0, horizon};
    }
    return (StepRun){gpu_ps + serial_ps, attention.increase_ps, UNLIMITED};
}
