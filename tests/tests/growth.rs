//! Many queues. The `growth` benchmark has the times, and goes up to the device's limits.

use bareverbs::testing::Fabric;
use bareverbs::{QpOptions, Status};
use bareverbs_tests::DEADLINE;

#[test]
fn more_queue_pairs_than_the_iommu_has_mappings_work_fail_and_are_made_again() {
    const COUNT: usize = 6000;
    let pd = Fabric::new().options("mappings=4600").domain().unwrap();
    let mut cq = pd.device().completion_queue(2 * COUNT as u32).unwrap();
    let buffers = pd.pool(COUNT, 8).unwrap();
    let options = QpOptions::default().send_depth(1).receive_depth(1);
    let mut pairs = Vec::new();
    for _ in 0..2 {
        let first = pairs.len();
        pairs.resize_with(COUNT, || pd.queue_pair(&cq, &options).unwrap());
        for pair in &mut pairs[first..] {
            pair.connect(&pair.endpoint()).unwrap();
            pair.receive_with_id(buffers.take().unwrap(), pair.number().into()).unwrap();
            pair.send(&u64::from(pair.number()).to_ne_bytes()).unwrap();
        }
        for _ in 0..2 * (COUNT - first) {
            let completion = cq.wait(DEADLINE).unwrap().unwrap();
            assert_eq!(completion.status(), Status::Success);
            assert!(completion.id() == 0 || completion.data() == completion.id().to_ne_bytes());
        }
        let mut keep = [true, true, false].into_iter().cycle();
        pairs.retain(|_| keep.next().unwrap());
    }

    // A receive has no doorbell, so the model must come round to each failed queue pair.
    pairs.iter_mut().for_each(|pair| pair.fail().unwrap());
    pairs.iter_mut().for_each(|pair| pair.receive(buffers.take().unwrap()).unwrap());
    for _ in &pairs {
        assert_eq!(cq.wait(DEADLINE).unwrap().unwrap().status(), Status::Flushed);
    }
}
