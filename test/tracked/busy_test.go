package tracked_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestEachCopyOfABusyImageShowsOneInstant(t *testing.T) {
	for name, more := range map[string][]string{"unprotected": nil, "with a schedule": {"snapshot-schedule", "1000h=2"}} {
		t.Run(name, func(t *testing.T) {
			n := start(t, 2, rig.OnPlain)
			v := create(t, image(0, more...), n[0])
			ws := startWriters(t, v.Target(), 2, 4*rig.MiB)
			copies := map[string]func() (content, error){
				"a clone":           func() (content, error) { return v.consume(v.copyOn(n[0], v.newName(), "", v.ID)) },
				"a clone elsewhere": func() (content, error) { return v.consume(v.copyOn(n[1], v.newName(), "", v.ID)) },
				"an export": func() (content, error) {
					return v.untar(n[0].Admin().Export(n[0].Context(), &adminpb.ExportRequest{VolumeId: v.ID}))
				},
				"a snapshot": func() (content, error) {
					id := v.snapshot()
					got, err := v.export(n[0], id)
					v.taken[id] = got
					return got, err
				},
			}
			for _, what := range slices.Sorted(maps.Keys(copies)) {
				v.write()
				before := ws.progress()
				got, err := copies[what]()
				if err != nil {
					t.Fatalf("%s: %v", what, err)
				}
				ws.wantInstant(what, got, before, v.files)
			}

			awaitStep := n[0].BeginChange(&adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: move, Node: "n2"})
			awaitStep(adminpb.HomesProgress_WAITING)
			v.write()
			v.stopWriters(ws)
			v.Unmount()
			awaitStep(adminpb.HomesProgress_DONE)
			v.use(n[1])
			v.mountAndCheck()
			v.wantSnapshots(n[1])
		})
	}
}

func TestAReadEndsUnderWritersThatOutrunIt(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	v := createSynced(t, 96*rig.MiB, n...)
	ws := startWriters(t, v.Target(), 4, 12*rig.MiB)
	// By the end of this hold, the writers have overwritten more than the relay has memory for.
	outrun := func(call func() error) (before []uint64) {
		n[0].Arm("relay.begun", "hold")
		passed, release := n[0].Trace(), n[0].Hold("freeze.exclude", call)
		before = ws.progress()
		for i := range before {
			sandbox.Await(t, "the files are overwritten", func() bool { return ws.done[i].Load() > before[i]+3*uint64(ws.chunks) })
		}
		n[0].Disarm("freeze.exclude")
		sandbox.Await(t, "a freeze has ended without waiting for the destination", func() bool {
			_, since, _ := strings.Cut(strings.Join(passed(), " "), "relay.begun")
			return strings.Count(since, "freeze.frozen") >= 3
		})
		n[0].Disarm("relay.begun")
		rig.Check(t, release())
		return before
	}
	var id string
	before := outrun(func() (err error) { id, err = v.Snapshot("outrun", nil); return err })
	v.taken[id] = v.must(v.export(n[0], id))
	ws.wantInstant("the snapshot", v.taken[id], before, v.files)
	before = outrun(func() error { return v.trySync(n[0].Context()) })
	v.stopWriters(ws)
	ws.wantInstant("the standby", v.must(v.readImage(v.imageOn(n[1]))), before, v.files)
	v.wantEverywhere(n...)
}

// firstFrameRead is an export of which one frame has arrived. The driver can send only a little more until it is read on.
type firstFrameRead struct {
	adminpb.Admin_ExportSnapshotClient
	first *wire.Frame
}

func (s *firstFrameRead) Recv() (*wire.Frame, error) {
	if frame := s.first; frame != nil {
		s.first = nil
		return frame, nil
	}
	return s.Admin_ExportSnapshotClient.Recv()
}

func TestDeletesInAnyOrderSpoilNoReader(t *testing.T) {
	for round := range 3 {
		t.Run(fmt.Sprint(round), func(t *testing.T) {
			n := start(t, 2, rig.OnPlain)
			spec := image(1)
			spec.Bytes = 96 * rig.MiB
			v := create(t, spec, n...)
			v.put(v.Target(), "cushion", 24*rig.MiB) // It comes first in an export, and is more than the stream buffers.
			ids := v.history(5)
			v.Unmount()
			v.sync()
			read, reader := ids[1+round], n[round%2]
			stream, err := reader.Admin().ExportSnapshot(reader.Context(), &adminpb.ExportSnapshotRequest{SnapshotId: read})
			rig.Check(t, err)
			first, err := stream.Recv()
			rig.Check(t, err)
			var restored rig.Volume
			outcome := make(chan error, 1)
			go func() { var err error; restored, err = v.copyOn(reader, "restored", read, ""); outcome <- err }()

			for _, i := range v.random.Perm(len(ids) + 1) {
				switch {
				case i == len(ids):
					rig.Check(t, v.Delete())
				case ids[i] == read:
					rig.WantError(t, reader.DeleteSnapshot(read), codes.FailedPrecondition, "being copied")
				default:
					v.deleteSnapshot(ids[i])
				}
			}
			v.want("the export", v.must(v.untar(&firstFrameRead{stream, first}, nil)), v.taken[read])
			err = <-outcome
			v.want("the restored snapshot", v.must(v.consume(restored, err)), v.taken[read])
			v.wantSnapshots(n...)
		})
	}
}

func TestSchedulesMergesAndVerificationsUnderWritersAgree(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	v := create(t, image(1, "sync-interval", "1s"), n...)
	ws := startWriters(t, v.Target(), 2, 2*rig.MiB)
	before := ws.progress()
	rig.Check(t, v.Schedule("1s=2"))
	seen := map[string]bool{}
	sandbox.Await(t, "some snapshots have come and gone", func() bool {
		v.wantNoFindings()
		for _, node := range n {
			for _, id := range snapshotsOn(t, node) {
				if seen[node.NodeID+id] {
					continue
				}
				if got, err := v.export(node, id); err == nil {
					ws.wantInstant("a snapshot on "+node.NodeID, got, before, v.files)
					seen[node.NodeID+id] = true
				} else if slices.Contains(snapshotsOn(t, node), id) && status.Code(err) != codes.NotFound {
					t.Fatal(err)
				}
			}
		}
		return len(seen) >= 8
	})
}

func TestAGroupOfBusyImagesFollowsItsVolumes(t *testing.T) {
	n := start(t, 2, rig.OnPlain)
	var members []*volume
	var busy []*writers
	var before [][]uint64
	for _, name := range []string{"data", "log"} {
		spec := image(1)
		spec.Name = name
		v := create(t, spec, n...)
		v.history(1)
		ws := startWriters(t, v.Target(), 1, 2*rig.MiB)
		members, busy, before = append(members, v), append(busy, ws), append(before, ws.progress())
	}
	group, err := n[0].Group("both", members[0].Volume, members[1].Volume)
	rig.Check(t, err)
	for i, v := range members {
		id := v.MemberOf(group)
		v.taken[id] = v.must(v.export(n[0], id))
		busy[i].wantInstant("its member of the group", v.taken[id], before[i], v.files)
		v.stopWriters(busy[i])
		v.snapshot()
		v.wantEverywhere(n...)
	}
}
