/* Admission only if the KV cache will fit at its coming peak, as in `engine/sglang_scheduler.py`.
 *
 * Of the forecasts that have one end, only the first can be the one that does not fit. So they are
 * kept as one sum, and the list is no longer than an answer, however large the batch is.
 */

/* The place of the first sum that does not end before `end`. */
static Int place_of(const Projection *projection, Int end) {
    const ForecastSum *sums = projection->by_end.items;
    Int low = projection->first, high = projection->by_end.count;
    if (low == high || end <= sums[low].end) return low;
    if (end > sums[high - 1].end) return high;
    /* No two have the same end, so in a large batch, which has nearly every end, few are left. */
    Int least = high - 1 - (sums[high - 1].end - end);
    high = min(high - 1, low + end - sums[low].end);
    for (low = max(low, least); low < high;) {
        Int middle = (low + high) / 2;
        bool is_before = sums[middle].end < end;
        low = is_before ? middle + 1 : low;
        high = is_before ? high : middle;
    }
    return low;
}

/* Adds a forecast to the sums, or with a sign of -1 takes it out. */
static void tally_forecast(Sim *sim, Projection *projection, const Forecast *forecast, Int sign) {
    Int place = place_of(projection, forecast->end);
    if (place == projection->by_end.count || projection->by_end.items[place].end != forecast->end)
        INSERT(sim, projection->by_end, place, (ForecastSum){.end = forecast->end});
    ForecastSum *sums = projection->by_end.items;
    Int bytes_per_step = sign * forecast->bytes_per_step;
    sums[place].count += sign;
    sums[place].bytes_per_step += bytes_per_step;
    sums[place].bytes_at_clock_0 +=
        sign * forecast->start_bytes - (Time)bytes_per_step * forecast->start;
    projection->count += sign;
    projection->bytes_per_step += bytes_per_step;
    projection->growth_bytes += (Time)bytes_per_step * forecast->end;

    /* Empty sums are passed over, and dropped once they are half of the list. */
    while (projection->first < projection->by_end.count && !sums[projection->first].count)
        projection->first++;
    if (2 * projection->first > projection->by_end.count) {
        projection->by_end.count -= projection->first;
        memmove(sums, sums + projection->first, projection->by_end.count * sizeof *sums);
        projection->first = 0;
    }
}

/* Whether the growth never exceeds this free room, with what finishing sequences add to it. */
static bool peak_fits(const Projection *projection, Int room_bytes, Int clock) {
    if (projection->count == 1) return true;
    Int all_bytes_per_step = projection->bytes_per_step;
    Int growth_bytes = (Int)(projection->growth_bytes - (Time)all_bytes_per_step * clock);
    const ForecastSum *sum = projection->by_end.items + projection->first;
    const ForecastSum *end = projection->by_end.items + projection->by_end.count;
    for (; sum < end && growth_bytes > room_bytes; sum++) {
        if (sum->count && (sum->end - clock) * all_bytes_per_step > room_bytes) return false;
        room_bytes += (Int)(sum->bytes_at_clock_0 + (Time)sum->bytes_per_step * clock);
        growth_bytes -= sum->bytes_per_step * (sum->end - clock);
        all_bytes_per_step -= sum->bytes_per_step;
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
    sequence->forecast =
        (Forecast){clock + steps, clock, start_bytes, ceil_div(growth_bytes, steps)};
    tally_forecast(sim, projection, &sequence->forecast, 1);
    if (peak_fits(projection, engine->free_bytes - start_bytes, clock)
        && allocate_kv(sim, engine, sequence, promised_bytes))
        return true;
    tally_forecast(sim, projection, &sequence->forecast, -1);
    projection->refused = sequence;
    return false;
}

/* The others decoded while this sequence waited for its cache, so its forecast shifts. */
static void shift_forecast(Sim *sim, Replica *engine, Sequence *sequence) {
    if (sequence->forecast.start == engine->decoding.clock) return;
    tally_forecast(sim, &engine->projection, &sequence->forecast, -1);
    sequence->forecast.end += engine->decoding.clock - sequence->forecast.start;
    sequence->forecast.start = engine->decoding.clock;
    tally_forecast(sim, &engine->projection, &sequence->forecast, 1);
}
