// The judge is a kubelet stand-in that times one device plugin from outside. It is written in Go, as
// the kubelet is, since a Python client would add more time than the plugin takes.
//
//	judge DEVICE-PLUGIN-PATH
//
// It reads one command a line, with tabs between the words, and answers each with seconds. A command
// that names HEALTHY ends when a list arrives with that many healthy IDs. A list has arrived when
// its bytes have, before they are decoded.
//
//	await HEALTHY SINCE     times from SINCE, a reading of CLOCK_MONOTONIC
//	unplug HEALTHY PATH...  deletes the files
//	plug HEALTHY PATH...    makes them
//	write HEALTHY PATH TEXT writes to the FIFO
//	stop                    stops the kubelet
//	start HEALTHY           starts it again, which deletes every socket
//	allocate                calls Allocate for one healthy ID
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"math/rand"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	api "fastdp/api"
)

// Before each sample the judge rests this long, since a real event finds the machine idle.
const rest = 10 * time.Millisecond

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func now() float64 {
	var t unix.Timespec
	check(unix.ClockGettime(unix.CLOCK_MONOTONIC, &t))
	return float64(t.Nano()) / 1e9
}

func begin() float64 {
	time.Sleep(rest)
	return now()
}

type list struct {
	arrived float64
	encoded []byte
}

// stamp is a codec that notes when a list arrived, and leaves it encoded.
type stamp struct{}

func (stamp) Name() string                  { return "proto" }
func (stamp) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }
func (stamp) Unmarshal(encoded []byte, v any) error {
	*v.(*list) = list{now(), append([]byte(nil), encoded...)}
	return nil
}

type kubelet struct {
	api.UnimplementedRegistrationServer
	directory string
	server    *grpc.Server
	plugin    atomic.Pointer[grpc.ClientConn]
	lists     chan list
	healthy   []string
}

// Register does as the kubelet does: it connects and asks for the options before it answers.
func (k *kubelet) Register(ctx context.Context, r *api.RegisterRequest) (*api.Empty, error) {
	conn := must(grpc.Dial("unix://"+filepath.Join(k.directory, r.Endpoint),
		grpc.WithInsecure(), grpc.WithAuthority("localhost")))
	client := api.NewDevicePluginClient(conn)
	if _, err := client.GetDevicePluginOptions(ctx, &api.Empty{}); err != nil {
		conn.Close()
		return nil, err
	}
	k.plugin.Store(conn)
	go func() {
		defer conn.Close()
		stream, err := client.ListAndWatch(context.Background(), &api.Empty{}, grpc.ForceCodec(stamp{}))
		for err == nil {
			var l list
			if err = stream.RecvMsg(&l); err == nil {
				k.lists <- l
			}
		}
	}()
	return &api.Empty{}, nil
}

// start returns the time at which the plugin could first have noticed.
func (k *kubelet) start() float64 {
	k.server = grpc.NewServer()
	api.RegisterRegistrationServer(k.server, k)
	sockets := must(filepath.Glob(k.directory + "/*"))
	began := begin()
	for _, path := range sockets {
		os.Remove(path)
	}
	go k.server.Serve(must(net.Listen("unix", k.directory+"/kubelet.sock")))
	return began
}

func (k *kubelet) stop() {
	k.server.Stop()
	k.plugin.Load().Close()
}

func (k *kubelet) await(healthy string, since float64) float64 {
	deadline := time.NewTimer(30 * time.Second)
	defer deadline.Stop()
	for {
		select {
		case l := <-k.lists:
			var decoded api.ListAndWatchResponse
			check(proto.Unmarshal(l.encoded, &decoded))
			k.healthy = nil
			for _, device := range decoded.Devices {
				if device.Health == "Healthy" {
					k.healthy = append(k.healthy, device.ID)
				}
			}
			if l.arrived > since && strconv.Itoa(len(k.healthy)) == healthy {
				return l.arrived - since
			}
		case <-deadline.C:
			log.Panicf("no list had %s healthy IDs; the last had %d", healthy, len(k.healthy))
		}
	}
}

func (k *kubelet) allocate() float64 {
	client := api.NewDevicePluginClient(k.plugin.Load())
	request := &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{
		{DevicesIds: []string{k.healthy[rand.Intn(len(k.healthy))]}}}}
	began := begin()
	reply := must(client.Allocate(context.Background(), request))
	took := now() - began
	if len(reply.ContainerResponses[0].Devices) != 2 {
		log.Panicf("expected a card and a render node, but got %v", reply)
	}
	return took
}

func (k *kubelet) run(command string, words []string) float64 {
	switch command {
	case "await":
		return k.await(words[0], must(strconv.ParseFloat(words[1], 64)))
	case "unplug":
		began := begin()
		for _, path := range words[1:] {
			check(unix.Unlink(path))
		}
		return k.await(words[0], began)
	case "plug":
		began := now()
		for _, path := range words[1:] {
			check(unix.Mknod(path, unix.S_IFREG|0o660, 0))
		}
		return k.await(words[0], began)
	case "write":
		fifo := must(unix.Open(words[1], unix.O_WRONLY|unix.O_NONBLOCK, 0))
		defer unix.Close(fifo)
		began := begin()
		must(unix.Write(fifo, []byte(words[2])))
		return k.await(words[0], began)
	case "stop":
		k.stop()
		return 0
	case "start":
		return k.await(words[0], k.start())
	case "allocate":
		return k.allocate()
	}
	panic("unknown command " + command)
}

func main() {
	debug.SetGCPercent(-1) // Garbage is collected between samples, never during one.
	k := &kubelet{directory: os.Args[1], lists: make(chan list, 100)}
	k.start()
	fmt.Println(0)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		words := strings.Split(lines.Text(), "\t")
		seconds := k.run(words[0], words[1:])
		if words[0] == "plug" || words[0] == "stop" || words[0] == "await" {
			runtime.GC()
		}
		fmt.Println(seconds)
	}
}
