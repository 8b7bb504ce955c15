//! Maximum flow, for graphs that are solved many times over with new capacities.

use crate::lists::Lists;

pub(crate) const SOURCE: usize = 0;
pub(crate) const SINK: usize = 1;

/// Keeps the work linear in the graph's size. The graphs of real steps need far fewer.
const MAX_PHASES: usize = 64;

const UNREACHED: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Arc {
    to: u32,
    /// Edge `n` is arc `2n`, and its reverse is arc `2n + 1`.
    id: u32,
}

pub(crate) struct FlowGraph {
    arcs: Lists<Arc>,
    nodes: usize,
}

pub(crate) struct Flow {
    /// No cut is cheaper than this.
    pub value: f64,
    levels: Vec<u32>,
}

impl Flow {
    /// Whether the node is on the source's side of the smallest minimum cut.
    pub fn reaches(&self, node: usize) -> bool {
        self.levels[node] != UNREACHED
    }
}

impl FlowGraph {
    pub fn new(nodes: usize, edges: impl Iterator<Item = (usize, usize)>) -> Self {
        let arc = |to: usize, id| Arc { to: to as u32, id };
        let arcs = (edges.zip((0..).step_by(2)))
            .flat_map(|((from, to), id)| [(from, arc(to, id)), (to, arc(from, id + 1))]);
        Self {
            arcs: Lists::group(nodes, arcs.collect()),
            nodes,
        }
    }

    /// Dinic's algorithm, except that a phase also takes the longer paths that its levels allow.
    /// Nearly every node here has an edge to the sink, so that saves most of the phases.
    pub fn maximize(&self, capacities: impl Iterator<Item = f64>) -> Flow {
        let mut room: Vec<_> = capacities.flat_map(|capacity| [capacity, 0.0]).collect();
        let mut flow = Flow {
            value: 0.0,
            levels: vec![UNREACHED; self.nodes],
        };
        for _ in 0..MAX_PHASES {
            if !self.find_levels(&room, &mut flow.levels) {
                break;
            }
            flow.value += self.saturate(&mut room, &flow.levels);
        }
        flow
    }

    /// Numbers the nodes by their distance from the source, and says whether the sink is in reach.
    fn find_levels(&self, room: &[f64], levels: &mut [u32]) -> bool {
        levels.fill(UNREACHED);
        levels[SOURCE] = 0;
        let mut queue = Vec::with_capacity(self.nodes);
        queue.push(SOURCE);
        let (mut next, mut reached) = (0, false);
        while let Some(&node) = queue.get(next) {
            next += 1;
            for arc in self.arcs[node]
                .iter()
                .filter(|arc| room[arc.id as usize] > 0.0)
            {
                let to = arc.to as usize;
                if to == SINK {
                    reached = true;
                } else if levels[to] == UNREACHED {
                    levels[to] = levels[node] + 1;
                    queue.push(to);
                }
            }
        }
        reached
    }

    /// Sends flow down the levels until every such path is blocked. A path can be as long as the
    /// step, so the search keeps its own stack.
    fn saturate(&self, room: &mut [f64], levels: &[u32]) -> f64 {
        let mut tried = vec![0; self.nodes];
        let mut path = Vec::new();
        let mut top = Visit::new(SOURCE, f64::INFINITY);
        loop {
            let arc = self.arcs[top.node].get(tried[top.node]);
            match arc.filter(|_| top.node != SINK && top.left > 0.0) {
                Some(&Arc { to, id }) => {
                    let (to, id) = (to as usize, id as usize);
                    if room[id] > 0.0 && (to == SINK || levels[to] == levels[top.node] + 1) {
                        let next = Visit::new(to, top.left.min(room[id]));
                        path.push((std::mem::replace(&mut top, next), id));
                    } else {
                        tried[top.node] += 1;
                    }
                }
                None => {
                    let Some((parent, id)) = path.pop() else {
                        return top.sent;
                    };
                    let is_blocked = top.node != SINK && top.left > 0.0;
                    let sent = if is_blocked { top.sent } else { top.offered };
                    top = parent;
                    room[id] -= sent;
                    room[id ^ 1] += sent;
                    top.sent += sent;
                    top.left -= sent;
                    tried[top.node] += usize::from(is_blocked);
                }
            }
        }
    }
}

/// A node on the search's path, and what became of the flow that was offered to it.
struct Visit {
    node: usize,
    offered: f64,
    sent: f64,
    left: f64,
}

impl Visit {
    fn new(node: usize, offered: f64) -> Self {
        Self {
            node,
            offered,
            sent: 0.0,
            left: offered,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const NODES: usize = 8;

    proptest! {
        #![proptest_config(ebbtide_ir::testing::config(256))]

        #[test]
        fn the_flow_and_its_cut_match_the_cheapest_of_all_cuts(
            edges in vec((0..NODES, 0..NODES, 0..9u8), 0..30),
        ) {
            let graph = FlowGraph::new(NODES, edges.iter().map(|&(from, to, _)| (from, to)));
            let flow = graph.maximize(edges.iter().map(|edge| f64::from(edge.2)));
            let cost = |inside: &dyn Fn(usize) -> bool| -> f64 {
                let crossing = edges.iter().filter(|edge| inside(edge.0) && !inside(edge.1));
                crossing.map(|edge| f64::from(edge.2)).sum()
            };
            let cheapest = (0..1 << NODES)
                .filter(|set| set >> SOURCE & 1 == 1 && set >> SINK & 1 == 0)
                .map(|set| cost(&|node| set >> node & 1 == 1))
                .fold(f64::INFINITY, f64::min);
            prop_assert_eq!(flow.value, cheapest);
            prop_assert_eq!(cost(&|node| flow.reaches(node)), cheapest);
        }
    }
}
