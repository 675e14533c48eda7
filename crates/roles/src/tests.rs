//! Every role's model, with tiny seeded weights.

use crate::{Loaded, ModelSpec, Setup};
use std::sync::Arc;
use vivad_config::{Config, Role, Shapes};
use vivad_ops::{Device, Target};
use vivad_runtime::{DeviceThread, MemoryBudget, Plan, Runtime};

pub fn load(role: Role) -> Loaded {
    let config = Config { synthetic: Some(Shapes::Tiny), ..Config::parse("llm.model = 'seeded'").unwrap() };
    let spec = ModelSpec::read(role, &config, None).unwrap();
    let plan = Plan::new(&config, &[(role, spec.footprint(&config, Target::Cpu).unwrap())], None).unwrap();
    let runtime = Runtime::new(config, Device::cpu(), MemoryBudget::default());
    runtime.plan.set(plan).unwrap();
    let inbox = DeviceThread::start(runtime).unwrap().inbox(role);
    spec.load(Setup { inbox, progress: Arc::new(|_, _, _| ()), outside_budget_bytes: 0 }).unwrap()
}

#[test]
fn every_model_takes_its_largest_step() {
    for &role in Role::ALL {
        (load(role).runner)().unwrap().warm_up().unwrap();
    }
}
