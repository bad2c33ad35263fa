/* An engine's step loop and its leaps, as in `engine/replica.py`. */

static void end_leap(Sim *, void *);

/* How long the first `steps` of the present leap take. */
static inline Time leap_ps(const Replica *engine, Int steps) {
    return (Time)steps * engine->step_ps + (Time)(steps * (steps - 1) / 2) * engine->increase_ps;
}

/* Sets the leap's length in steps, and a timer for its end in place of any earlier one. */
static inline void end_after(Sim *sim, Replica *engine, Int steps) {
    engine->steps = steps;
    Time delay_ps = engine->start_ps + leap_ps(engine, steps) - sim->now;
    engine->timer = start_timer(sim, delay_ps, -engine->number, end_leap, engine);
}

/* How many steps of the present leap have ended by a time. Its series is solved in floating point,
 * and the answer is then made exact. */
static Int steps_done(const Replica *engine, Time at_ps) {
    if (engine->steps == 1) return 0;
    Time elapsed_ps = at_ps - engine->start_ps;
    double b = engine->step_ps - engine->increase_ps / 2.0, c = to_double(elapsed_ps);
    double root = 2 * c / (b + sqrt(b * b + 2 * c * engine->increase_ps));
    Int steps = root < engine->steps ? (Int)root : engine->steps;
    while (steps > 0 && leap_ps(engine, steps) > elapsed_ps) steps--;
    while (steps < engine->steps && leap_ps(engine, steps + 1) <= elapsed_ps) steps++;
    return steps;
}

/* The first of the virtual engines that share this one's pipeline. */
static inline Replica *pipeline_of(Replica *engine) {
    return engine - engine->index % engine->pool->stages;
}

static bool pipeline_has_prompt(Replica *engine) {
    const Replica *first = pipeline_of(engine);
    for (Int stage = 0; stage < engine->pool->stages; stage++)
        if (first[stage].holds_up_others) return true;
    return false;
}

/* How long a step that starts now waits for the batches ahead of it, whose leaps end with them. */
static Int wait_in_pipeline_ps(Sim *sim, Replica *engine, Int step_ps) {
    Int stages = engine->pool->stages;
    Time start_ps = sim->now, last_end_ps = sim->now;
    for (Replica *first = pipeline_of(engine), *other = first; other < first + stages; other++) {
        if (other == engine || !other->steps) continue;
        /* Of the steps that end at one instant, those of lower numbers end after this one's. */
        bool is_pending = engine->steps > 0 && other->number < engine->number;
        Int done = steps_done(other, sim->now - is_pending);
        if (done + 1 < other->steps) end_after(sim, other, done + 1);
        Int its_step_ps = other->step_ps + done * other->increase_ps;
        Time its_start_ps = other->start_ps + leap_ps(other, done);
        Time first_stage_end_ps = other->first_stage_end_ps;
        if (!first_stage_end_ps) first_stage_end_ps = its_start_ps + its_step_ps / stages;
        start_ps = later(start_ps, first_stage_end_ps);
        last_end_ps = later(last_end_ps, its_start_ps + its_step_ps);
    }
    Int stage_ps = step_ps / stages;
    engine->first_stage_end_ps = start_ps + stage_ps;
    return (Int)(later(start_ps, last_end_ps + stage_ps - step_ps) - sim->now);
}

/* Sums up the batch's chunks. Data-parallel ranks step together, so the busiest counts. */
static PromptTotals prompt_totals(Sim *sim, const Replica *engine) {
    const Pool *pool = engine->pool;
    PromptTotals totals = {.chunks = ceil_div(engine->num_chunks, pool->costs.ranks)};
    const Sequence *first = engine->prefilling.first, *each;
    for (each = first; each && each->has_chunk; each = each->next)
        pool->rank_tokens[each->chunk_rank] = pool->rank_attention_ps[each->chunk_rank] = 0;
    for (each = first; each && each->has_chunk; each = each->next) {
        Int rank = each->chunk_rank, tokens = each->chunk_tokens,
            computed = each->num_computed_tokens;
        pool->rank_tokens[rank] += tokens;
        pool->rank_attention_ps[rank] += prefill_attention_ps(sim, &pool->costs, tokens, computed);
        totals.tokens = max(totals.tokens, pool->rank_tokens[rank]);
        totals.attention_ps = max(totals.attention_ps, pool->rank_attention_ps[rank]);
        totals.all_tokens += tokens;
        totals.ends += computed + tokens == each->num_prefill_tokens;
    }
    return totals;
}

/* Schedules a batch, and sets a timer for the end of the last step that repeats it. */
static void start_leap(Sim *sim, Replica *engine) {
    engine->timer = 0;
    Int steps = schedule(sim, engine);
    if (!steps) {
        engine->steps = 0;
        return;
    }
    StepRun attention = {0};
    PromptTotals prompts = {0};
    if (engine->num_decodes) attention = decode_attention_ps(sim, engine->pool, &engine->decoding);
    if (engine->num_chunks) prompts = prompt_totals(sim, engine);
    StepRun run = step_ps(sim, &engine->pool->costs, engine->num_decodes, attention, prompts);
    Int wait_ps = 0;
    if (engine->pool->stages > 1) {
        engine->first_stage_end_ps = 0;
        engine->holds_up_others = engine->num_chunks > 0;
        if (pipeline_has_prompt(engine)) {
            wait_ps = wait_in_pipeline_ps(sim, engine, run.step_ps);
            run.step_ps += wait_ps;
            steps = 1;
        }
    }
    engine->start_ps = sim->now;
    engine->step_ps = run.step_ps;
    engine->increase_ps = run.increase_ps;
    end_after(sim, engine, sim->leap ? min(steps, run.horizon) : 1);
    if (!sim->record) return;
    /* Python rounds an integer to a double, and only then to a float. */
    engine->log_row = (StepRow){
        .start_ps = sim->now_ps,
        .step_ps = (double)run.step_ps,
        .increase_ps = (float)(double)run.increase_ps,
        .wait_ps = (float)(double)wait_ps,
        .engine = (int32_t)engine->number,
        .decoding = (int32_t)engine->decoding.all.count,
        .blocked = (int8_t)engine->blocked,
        .free_bytes = (float)(double)max(engine->free_bytes, 0),
        .decodes = (int32_t)engine->num_decodes,
        .decode_attention_ps = (float)(double)attention.step_ps,
        .prompts = (int32_t)prompts.chunks,
        .prompt_tokens = (int32_t)prompts.tokens,
        .prefill_attention_ps = (float)(double)prompts.attention_ps,
        .all_prompt_tokens = (int32_t)prompts.all_tokens,
        .ends = (int32_t)prompts.ends,
    };
}

static void end_leap(Sim *sim, void *argument) {
    Replica *engine = argument;
    if (sim->timer != engine->timer) return; /* the leap was cut short */
    if (sim->record) {
        engine->log_row.steps = (int32_t)engine->steps;
        APPEND(sim, engine->log, engine->log_row);
    }
    engine->holds_up_others = false;
    update(sim, engine, engine->steps);
    FOR_EACH(sequence, engine->finished) finish(sim, engine, sequence);
    start_leap(sim, engine);
}

static void wake(Sim *sim, void *engine) { start_leap(sim, engine); }

/* Has the engine schedule again, `after_steps` after the step that is running, or at once if it is
 * idle. Returns the number of the step that it will then choose. */
static Int interrupt(Sim *sim, Replica *engine, Int after_steps, bool cuts_leap) {
    if (!engine->steps) {
        if (!engine->timer) engine->timer = start_timer(sim, 0, WAKING, wake, engine);
        return engine->step;
    }
    Int steps = steps_done(engine, sim->now) + 1 + after_steps;
    if (cuts_leap && steps < engine->steps) end_after(sim, engine, steps);
    return engine->step + steps;
}

/* Tells an engine of a sequence whose transfer has arrived. */
static void deliver(Sim *sim, void *argument) {
    Sequence *sequence = argument;
    queue_append(&sequence->engine->arrived, sequence);
    interrupt(sim, sequence->engine, 0, true);
}

/* Takes a new sequence. Behind other waiting ones it changes nothing, so a leap goes on. */
static void submit(Sim *sim, Replica *engine, Sequence *sequence) {
    sequence->engine = engine;
    queue_append(&engine->arriving, sequence);
    Int lookahead_steps = engine->pool->scheduler.lookahead_steps;
    sequence->ready_step = interrupt(sim, engine, lookahead_steps, !engine->waiting.count);
}
