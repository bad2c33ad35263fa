/* Transfers that share links evenly, as in `core/links.py`. */

static void end_next_transfer(Sim *, void *);

static inline bool transfer_is_before(Transfer a, Transfer b) {
    return a.end_bytes < b.end_bytes || (a.end_bytes == b.end_bytes && a.order < b.order);
}

static void update_counter(Sim *sim, Path *path) {
    path->counter_bytes += path->bytes_per_ps * to_double(sim->now - path->counted_until_ps);
    path->counted_until_ps = sim->now;
}

/* Sets a timer for the end of the next transfer, at the present share of the links. */
static void update_rate(Sim *sim, Path *path) {
    update_counter(sim, path);
    path->last_sharing = sim->sharings;
    double bytes_per_s = INFINITY;
    for (Int place = 0; place < path->num_links; place++) {
        double share = path->links[place]->bytes_per_s / path->links[place]->num_transfers;
        bytes_per_s = share < bytes_per_s ? share : bytes_per_s;
    }
    path->bytes_per_ps = bytes_per_s / PS_PER_S;
    double left_bytes = fmax(path->in_flight.items[0].end_bytes - path->counter_bytes, 0);
    Time delay_ps = to_time(ceil(left_bytes / path->bytes_per_ps));
    path->timer = start_timer(sim, delay_ps, NORMAL, end_next_transfer, path);
}

/* Adds a transfer to a path's links, or takes one off, and gives their paths new rates. */
static void share_links(Sim *sim, Path *path, Int change) {
    for (Int place = 0; place < path->num_links; place++)
        path->links[place]->num_transfers += change;
    sim->sharings++;
    if (path->in_flight.count) update_rate(sim, path);
    for (Int each = 0; each < path->num_links; each++) {
        Link *link = path->links[each];
        for (Int place = 0; place < link->paths.count; place++) {
            Path *other = link->paths.items[place];
            if (!other->in_flight.count) {
                REMOVE(link->paths, place);
                place--;
            } else if (other->last_sharing != sim->sharings) {
                update_rate(sim, other);
            }
        }
    }
}

/* Starts a transfer. The path's `on_arrival` is called one latency after its last byte has left. */
static void send_bytes(Sim *sim, Path *path, double size_bytes, Sequence *sequence) {
    if (!path->in_flight.count) {
        path->counter_bytes = path->bytes_per_ps = 0;
        for (Int place = 0; place < path->num_links; place++)
            APPEND(sim, path->links[place]->paths, path);
    }
    update_counter(sim, path);
    Transfer transfer = {path->counter_bytes + size_bytes, size_bytes, sim->now_ps, path->order++,
                         sequence};
    HEAP_PUSH(sim, path->in_flight, transfer, transfer_is_before);
    share_links(sim, path, 1);
}

/* The path from a prefill engine to a decoder. One without transfers has no state, so it is then
 * used between any other two. */
static Path *path_between(Sim *sim, Replica *source, Replica *target) {
    for (Int place = 0; place < source->port.paths.count; place++)
        if (source->port.paths.items[place]->target == target->number)
            return source->port.paths.items[place];
    Path *path =
        sim->idle_paths.count ? sim->idle_paths.items[--sim->idle_paths.count] : NEW(sim, Path, 1);
    path->links[0] = &source->port;
    path->links[1] = &target->port;
    path->num_links = 2;
    path->source = source->number;
    path->target = target->number;
    path->latency_s = target->pool->port.latency_s;
    path->on_arrival = end_transfer;
    return path;
}

static void end_next_transfer(Sim *sim, void *argument) {
    Path *path = argument;
    if (sim->timer != path->timer) return; /* the rate has changed since this timer was set */
    Transfer transfer = path->in_flight.items[0];
    HEAP_DROP_FIRST(path->in_flight, transfer_is_before);
    share_links(sim, path, -1);
    if (!path->in_flight.count && path->on_arrival == end_transfer)
        APPEND(sim, sim->idle_paths, path);
    if (sim->record && transfer.size_bytes) {
        TransferRow row = {path->source, path->target, transfer.start_ps, sim->now_ps,
                           transfer.size_bytes};
        APPEND(sim, sim->transfers, row);
    }
    call_later(sim, path->latency_s, path->on_arrival, transfer.sequence);
}
