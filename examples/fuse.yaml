# squat.ai/fuse: up to ten containers at a time get /dev/fuse.
devices:
  - name: fuse
    groups:
      - count: 10
        paths: [{path: /dev/fuse}]
