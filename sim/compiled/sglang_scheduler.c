/* Admission only if the KV cache will fit at its coming peak, as in `engine/sglang_scheduler.py`. */

/* Where a sequence's forecast stands, or would stand, in the order of their ends. */
static Int forecast_place(const Projection *projection, const Sequence *sequence) {
    Int low = 0, high = projection->by_end.count, end = sequence->forecast.end;
    while (low < high) {
        Int middle = (low + high) / 2;
        const Sequence *other = projection->by_end.items[middle];
        if (other->forecast.end < end
            || (other->forecast.end == end && other->request_id < sequence->request_id))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add_forecast(Sim *sim, Projection *projection, Sequence *sequence) {
    Int place = forecast_place(projection, sequence);
    INSERT(sim, projection->by_end, place, sequence);
    projection->bytes_per_step += sequence->forecast.bytes_per_step;
    projection->growth_bytes += (Time)sequence->forecast.bytes_per_step * sequence->forecast.end;
}

static void remove_forecast(Projection *projection, const Sequence *sequence) {
    Int place = forecast_place(projection, sequence);
    REMOVE(projection->by_end, place);
    projection->bytes_per_step -= sequence->forecast.bytes_per_step;
    projection->growth_bytes -= (Time)sequence->forecast.bytes_per_step * sequence->forecast.end;
}

/* Whether the growth never exceeds this free room, with what finishing sequences add to it. */
static bool peak_fits(const Projection *projection, Int room_bytes, Int clock) {
    if (projection->by_end.count == 1) return true;
    Int all_bytes_per_step = projection->bytes_per_step;
    Int growth_bytes = (Int)(projection->growth_bytes - (Time)all_bytes_per_step * clock);
    for (Int place = 0; place < projection->by_end.count && growth_bytes > room_bytes; place++) {
        const Forecast *forecast = &projection->by_end.items[place]->forecast;
        if ((forecast->end - clock) * all_bytes_per_step > room_bytes) return false;
        room_bytes += forecast->start_bytes + forecast->bytes_per_step * (clock - forecast->start);
        growth_bytes -= forecast->bytes_per_step * (forecast->end - clock);
        all_bytes_per_step -= forecast->bytes_per_step;
    }
    return true;
}

/* As `allocate_kv`. Once it has refused a sequence, it tries again only when another has left. */
static bool allocate_projected(Sim *sim, Replica *engine, Sequence *sequence, Int promised_bytes) {
    const KVCacheSettings *cache = &engine->pool->kv_cache;
    Projection *projection = &engine->projection;
    if (sequence == projection->refused) return false;
    Int clock = engine->decoding.clock, steps = sequence->final_length + 1 - sequence->length;
    Int end_bytes = held_bytes(cache, sequence, sequence->final_length + 1);
    Int growth_bytes = max(end_bytes - held_bytes(cache, sequence, sequence->length), 0);
    Int start_bytes = bytes_to_admit(engine, sequence);
    sequence->forecast = (Forecast){clock + steps, clock, start_bytes, ceil_div(growth_bytes, steps)};
    add_forecast(sim, projection, sequence);
    if (peak_fits(projection, engine->free_bytes - start_bytes, clock)
        && allocate_kv(sim, engine, sequence, promised_bytes))
        return true;
    remove_forecast(projection, sequence);
    projection->refused = sequence;
    return false;
}

/* The others decoded while this sequence waited for its cache, so its forecast shifts. */
static void shift_forecast(Sim *sim, Replica *engine, Sequence *sequence) {
    remove_forecast(&engine->projection, sequence);
    sequence->forecast.end += engine->decoding.clock - sequence->forecast.start;
    sequence->forecast.start = engine->decoding.clock;
    add_forecast(sim, &engine->projection, sequence);
}
