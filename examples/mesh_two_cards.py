"""A hand-written Mesh TF model, split over two cards. Usage: python mesh_two_cards.py MODEL_DIR"""

import sys

import mtflms

mtflms.compat.install()

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()

graph = mtf.Graph()
mesh = mtf.Mesh(graph, "mesh")
batch, width, hidden = mtf.Dimension("batch", 4096), mtf.Dimension("width", 32), mtf.Dimension("hidden", 256)

points = mtf.import_tf_tensor(mesh, tf.random.normal([batch.size, width.size], seed=1), [batch, width])
state = points
for layer in range(16):
    wide = mtf.layers.dense(state, [hidden], [width], activation=mtf.tanh, use_bias=False, name=f"up_{layer}")
    state += 0.1 * mtf.layers.dense(wide, [width], [hidden], use_bias=False, name=f"down_{layer}")
loss = mtf.reduce_mean(mtf.square(state - mtf.sin(points)))
gradients = mtf.gradients([loss], [variable.outputs[0] for variable in graph.trainable_variables])
updates = mtf.optimize.SgdOptimizer(0.5).apply_grads(gradients, graph.trainable_variables)

# Each card holds half of every layer's hidden units.
cards = mtf.placement_mesh_impl.PlacementMeshImpl("model:2", "hidden:model", ["gpu:0", "gpu:1"])
lowering = mtf.Lowering(graph, {mesh: cards})
tf_loss = lowering.export_to_tf_tensor(loss)
train_op = tf.group([lowering.lowered_operation(update) for update in updates])

swap = mtflms.SwapHook(mtflms.SwapConfig(budget="40MiB"), [train_op, tf_loss], report_dir=f"{sys.argv[1]}/mtflms")
config = tf.ConfigProto(allow_soft_placement=True)
with tf.train.MonitoredTrainingSession(hooks=[mtf.MtfRestoreHook(lowering), swap], config=config) as session:
    for step in range(5):
        print(f"step {step}: loss {session.run([train_op, tf_loss])[1]:.4f}")
