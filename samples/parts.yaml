# A narrow YOLOv5-seg for the sample: half the width of yolov5n, with anchors for parts at size 320.
depth_multiple: 0.33
width_multiple: 0.125
anchors:
  - [16, 16, 26, 26, 36, 36]
  - [24, 64, 64, 24, 48, 48]
  - [48, 96, 96, 48, 80, 80]

# Each layer is [source, repeats, kind, arguments].
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C3, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C3, [256]] # 4: stride 8
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 6, C3, [512]] # 6: stride 16
  - [-1, 1, Conv, [768, 3, 2]]
  - [-1, 3, C3, [768]]
  - [-1, 1, SPPF, [768, 5]]

head:
  - [-1, 1, Conv, [512, 1, 1]] # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 3, C3, [512, false]]
  - [-1, 1, Conv, [256, 1, 1]] # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 3, C3, [384, false]] # 17: stride 8
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 14], 1, Concat, [1]]
  - [-1, 3, C3, [512, false]] # 20: stride 16
  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, 10], 1, Concat, [1]]
  - [-1, 3, C3, [768, false]] # 23: stride 32
  - [[17, 20, 23], 1, Segment, [nc, anchors, 16, 256]]
