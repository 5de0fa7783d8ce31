package protocol

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	volumeUUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
	volumeID   = volumeUUID + "@n1"
)

// localFields are the fields of state.Volume that other nodes are not told.
var localFields = []string{
	// How this node stores the record, and since when.
	".Meta.Format", ".Meta.Revision", ".Phase", ".Arrived",
	// This node's storage.
	".Path", ".RealPath", ".Birth", ".InMemory", ".Claimed", ".LeftBy",
	// This node's unfinished work and failures.
	".Intent", ".Growing", ".Failure", ".GrowthFailure", ".MountFailure",
	// A statement has its own time, and only the primary needs those of the standbys.
	".Replica.AsOf", ".Replica.Synced", ".Replica.Disks", ".Replica.Length",
	// Each primary verifies by its own clock.
	".Replica.Verified", ".Replica.Differed",
	// What this node's copy of a snapshot takes, and who holds it here.
	".Reserved", ".Holds", ".Moment", ".Removal", ".Spare", ".Native",
}

// filled returns a T in which every field is set, each number and text to a value of its own.
func filled[T any]() (result T) {
	var count int
	var fill func(reflect.Value)
	fill = func(v reflect.Value) {
		count++
		switch v.Kind() {
		case reflect.Bool:
			v.SetBool(true)
		case reflect.String:
			v.SetString(fmt.Sprint("text-", count))
		case reflect.Pointer:
			v.Set(reflect.New(v.Type().Elem()))
			fill(v.Elem())
		case reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
			fill(v.Index(0))
		case reflect.Map:
			key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
			fill(key)
			fill(value)
			v.Set(reflect.MakeMap(v.Type()))
			v.SetMapIndex(key, value)
		case reflect.Struct:
			for i := range v.NumField() {
				fill(v.Field(i))
			}
		default:
			v.Set(reflect.ValueOf(count).Convert(v.Type()))
		}
	}
	fill(reflect.ValueOf(&result).Elem())
	return result
}

// eachField calls visit with the path and both values of each field, but for the local ones.
func eachField(path string, a, b reflect.Value, visit func(path string, a, b reflect.Value)) {
	switch {
	case slices.Contains(localFields, path):
	case a.Kind() == reflect.Pointer && !b.IsNil():
		eachField(path, a.Elem(), b.Elem(), visit)
	case a.Kind() == reflect.Struct:
		for i := range a.NumField() {
			eachField(path+"."+a.Type().Field(i).Name, a.Field(i), b.Field(i), visit)
		}
	default:
		visit(path, a, b)
	}
}

// checkCarried fails for each field that is changed on its way. It also clears each flag in turn, to find two that are swapped.
func checkCarried[T any](t *testing.T, sent *T, carry func(*T) *T) {
	t.Helper()
	compare := func() {
		eachField("", reflect.ValueOf(sent), reflect.ValueOf(carry(sent)), func(path string, a, b reflect.Value) {
			if !reflect.DeepEqual(a.Interface(), b.Interface()) {
				t.Fatalf("%T%s is %v, and arrives as %v: add it to homes.proto and message.go, or to localFields", *sent, path, a, b)
			}
		})
	}
	compare()
	eachField("", reflect.ValueOf(sent), reflect.ValueOf(sent), func(_ string, field, _ reflect.Value) {
		if field.Kind() == reflect.Bool {
			field.SetBool(false)
			compare()
			field.SetBool(true)
		}
	})
}

func TestEveryFieldOfARecordIsSentOrLocal(t *testing.T) {
	rec := filled[state.Volume]()
	rec.ID = volumeUUID
	checkCarried(t, &rec, func(rec *state.Volume) *state.Volume {
		said, err := DecodeStatement(rec.WholeID(), encodeStatement(Statement{ID: rec.WholeID(), Record: rec}))
		if err != nil {
			t.Fatal(err)
		}
		return said.Record
	})
}

func TestEveryFieldOfAContentIsSent(t *testing.T) {
	checkCarried(t, new(filled[volume.Content]()), func(c *volume.Content) *volume.Content { return new(DecodeContent(EncodeContent(*c))) })
}

func TestEveryFieldOfASnapshotIsSentOrLocal(t *testing.T) {
	rec := filled[state.Snapshot]()
	rec.ID, rec.VolumeID, rec.VolumeBornOn = volumeUUID, volumeUUID, "n1"
	checkCarried(t, &rec, func(rec *state.Snapshot) *state.Snapshot {
		got := decodeSnapshots(volumeID, []*homespb.Snapshot{encodeSnapshot(ListedSnapshot{Snapshot: rec})})[0].Snapshot
		got.Disk = rec.Disk // A copy lies on the disk of its node's volume.
		return got
	})
}

func fillIn[T any](field *T) { *field = filled[T]() }

func TestAReplyArrivesWhole(t *testing.T) {
	full := Reply{
		Statement: Statement{ID: volumeID, Fault: "a fault", AsOf: time.Unix(1, 2), NoCopy: true},
		Presence:  volume.DeletedHere, Stopping: true, HearsPrimary: true, InUse: "in use", Unfit: "unfit",
	}
	fillIn(&full.Diverged)
	fillIn(&full.Tombstone)
	fillIn(&full.Contents)
	fillIn(&full.SnapshotDigest)
	fillIn(&full.DeletedSnapshots)
	full.Findings = []Finding{{What: "damage", IsRepaired: true}} // The asker knows the node.
	fillIn(&full.KeptAs)
	for _, sent := range []Reply{full, {Statement: Statement{ID: volumeID}}} {
		if got, err := decodeReply(volumeID, EncodeReply(sent)); err != nil || !reflect.DeepEqual(got, sent) {
			t.Errorf("sent %+v, got %+v, %v", sent, got, err)
		}
	}
}

func TestARecordOfAnotherVolumeIsRefused(t *testing.T) {
	for id, definition := range map[string]*homespb.Definition{
		volumeID:           nil,
		volumeUUID + "@n2": {Id: volumeUUID, BornOn: "n1"},
		"../elsewhere@n1":  {Id: "../elsewhere", BornOn: "n1"},
	} {
		_, err := DecodeStatement(id, &homespb.Statement{Home: &homespb.Home{}, Definition: definition})
		if !errors.Is(err, volume.ErrUnavailable) || !strings.Contains(err.Error(), "has described") {
			t.Errorf("%s: got %v", id, err)
		}
	}
}
