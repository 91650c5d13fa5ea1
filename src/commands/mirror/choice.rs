//! Which experts a mirror should hold.

use coli_checkpoint::expert::ExpertId;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub id: ExpertId,
    pub bytes: u64,
    pub heat: f32,
    pub staged: bool,
}

#[derive(Debug, Default)]
pub struct Choice {
    /// The experts to hold, the hottest first.
    pub chosen: Vec<Candidate>,
    /// Staged experts that must make way.
    pub displaced: Vec<ExpertId>,
}

/// The hottest experts that fit in `room`. Among equals, those already staged stay, and the rest
/// are spread over the layers, since a second drive shortens only the layers that it shares in.
pub fn choose(mut candidates: Vec<Candidate>, mut room: u64) -> Choice {
    let order = |one: &Candidate| (!one.staged, one.id.expert, one.id.layer);
    candidates.sort_by(|a, b| b.heat.total_cmp(&a.heat).then(order(a).cmp(&order(b))));
    let mut choice = Choice::default();
    for candidate in candidates {
        if candidate.bytes <= room {
            room -= candidate.bytes;
            choice.chosen.push(candidate);
        } else if candidate.staged {
            choice.displaced.push(candidate.id);
        }
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heat_comes_first_then_what_is_staged_then_an_even_spread() {
        let candidates: Vec<_> = (0..2)
            .flat_map(|layer| (0..4).map(move |expert| (layer, expert)))
            .map(|(layer, expert)| Candidate {
                id: ExpertId { layer, expert },
                bytes: 10,
                heat: if (layer, expert) == (1, 3) { 5.0 } else { 0.0 },
                staged: (layer, expert) == (0, 2),
            })
            .collect();
        let Choice { chosen, displaced } = choose(candidates.clone(), 49);
        let chosen: Vec<_> = chosen.iter().map(|one| (one.id.layer, one.id.expert)).collect();
        assert_eq!((chosen, displaced), (vec![(1, 3), (0, 2), (0, 0), (1, 0)], vec![]));
        assert_eq!(choose(candidates, 10).displaced, [ExpertId { layer: 0, expert: 2 }]);
    }
}
