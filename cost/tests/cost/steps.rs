use dryserve_cost::{Deployment, Model, Profile, StepModel};
use dryserve_sim::{BatchShape, CostModel, Nanos};

use crate::{chunk, decodes, deploy, facts};

fn steps(deployment: &Deployment) -> StepModel {
    deployment.step_model(&facts(deployment)).unwrap()
}

fn device_ms(model: &StepModel, shape: BatchShape) -> f64 {
    model.price(&[shape]).device.as_millis()
}

#[test]
fn every_model_on_every_gpu_is_slower_than_its_physical_bound_and_rises_with_work() {
    for gpu in Profile::data_sheets() {
        for name in Model::names() {
            let deployment = deploy(name, &gpu.name, 4);
            let model = steps(&deployment);
            let at = format!("{name} on {}", gpu.name);
            let sizes = [1, 2, 7, 64, 65, 200, 512];
            assert!(sizes.map(|n| device_ms(&model, decodes(n, 1000))).is_sorted(), "{at}");
            let lengths = [0, 100, 5000, 1 << 20, 1 << 27];
            assert!(lengths.map(|kv| device_ms(&model, decodes(8, kv))).is_sorted(), "{at}");
            assert!(lengths.map(|n| device_ms(&model, chunk(n + 1, 0))).is_sorted(), "{at}");
            // With every expert touched, a step reads all weights but the embedding's.
            let read_ms = deployment.weight_bytes() as f64 / gpu.memory_gb_s / 1e6;
            assert!(device_ms(&model, decodes(512, 1)) > 0.9 * read_ms, "{at}");
        }
    }
}

#[test]
fn the_breakdown_adds_up_to_the_price() {
    let model = steps(&deploy("mixtral-8x7b", "h100", 2));
    for shape in [decodes(1, 10), decodes(33, 900), decodes(600, 90), chunk(513, 7), chunk(9000, 0)]
    {
        let ranks = [shape];
        let (time, parts) = (model.price(&ranks), model.breakdown(&ranks));
        assert_eq!(parts.parts().iter().map(|part| part.1).sum::<Nanos>(), time.host + time.device);
        assert!(parts.experts > parts.gemm && parts.collectives > Nanos::ZERO, "{parts:?}");
    }
}
