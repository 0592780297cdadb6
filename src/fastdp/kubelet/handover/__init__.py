"""How two instances of fastdp find each other, and pass on the kubelet's connections.

An update goes like this:

1. The new instance finds the old one's peer socket, in device-plugins or plugins_registry, and asks
   for its status. It registers once it can replace the old one, and is unready until then.
2. The kubelet now calls the new instance, and the old one stops sending device lists.
3. On SIGTERM the old instance passes its connections to the new one, and exits. It passes them only
   to an instance that registered later, so in a cancelled update the old one first registers again.
4. The new instance sends its list again or, under DRA, its devices' health, which the kubelet
   clears when the stream of any instance ends.

Step 3 is for kubelets up to 1.34: see `peersocket`. Later ones keep a client for each socket, and
drop a resource only with its last client. Of DRA drivers, only 1.32 forgets one when any instance's
socket is removed, so there the old socket's file stays. What an instance holds, it passes on in the
next update. That ends when the kubelet restarts or the last instance stops.

A call that reaches the old instance just as it passes its connections on fails at once. That is at
least 0.5 s after the kubelet took the new instance, so only a stalled kubelet makes such a call.

In these cases the kubelet drops the resource until the remaining instance has registered again:

- The old instance is killed, or the new one hangs while the old one stops.
- The new instance would hold more than `peersocket.MAX_HELD` sockets. That takes over a hundred
  updates with no restart of the kubelet, and the count then starts again.
- One instance has registered `endpoint.MAX_SOCKETS` times beside others, as when four updates in a
  row are cancelled.
- The instances cannot reach each other, because of their mounts or a security policy.
"""
