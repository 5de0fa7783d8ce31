package reliability_test

import (
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/durable"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// A driver that is killed between a commit's write and its sync leaves the next one a state that is only in memory.
func TestStateReadAfterAKillSurvivesAPowerCut(t *testing.T) {
	t.Parallel()
	m := newMachine(t, layout{"ext4", "xfs"})
	c := m.newClient()
	path := filepath.Join(m.DataDir, "state.db")
	overwrite := func(data []byte) {
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		rig.Check(t, err)
		_, err = file.Write(data)
		rig.Check(t, err)
		rig.Check(t, file.Close())
	}
	before, err := os.ReadFile(path)
	rig.Check(t, err)
	c.do(c.create(plainDir))
	m.Kill()
	after, err := os.ReadFile(path)
	rig.Check(t, err)
	overwrite(before)
	rig.Check(t, durable.Sync(path))
	overwrite(after)

	m.Start()
	m.audit()
	m.cutPower()
	m.reboot()
	m.Start()
	m.audit()
}

// A commit can reach the disk and still report an error.
func TestRollbackLeavesNoReadyRecordWithoutData(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		call                  func(*client, *volume) *call
		ready, abandon, final string
	}{
		"volume":   {(*client).clone, "create.ready.after", "rollback.intent.before", "rollback.record.before"},
		"snapshot": {(*client).snapshot, "snapshot.ready.after", "snapshot.abandon.before", "snapshot.delete.record.before"},
	} {
		t.Run(name, func(t *testing.T) {
			need(t)
			m := newMachine(t, layout{})
			c := m.newClient()
			call := test.call(c, c.make(c.create(plainDir)))
			m.Arm(test.ready, "error")
			m.Arm(test.abandon, "error")
			m.Arm(test.final, "kill")
			rig.WantError(t, c.try(call), codes.Unavailable)
			m.Restart()
			m.audit()
			c.do(call)
			m.finish()
		})
	}
}

func TestVolumeUsedAfterAFailedDeleteIsKept(t *testing.T) {
	t.Parallel()
	need(t)
	m := newMachine(t, layout{})
	c := m.newClient()
	v := c.make(c.create(plainDir))
	m.Arm("delete.intent.after", "error")
	rig.WantError(t, v.Delete(), codes.Internal, "injected")
	c.do(v.publish())
	c.do(c.write(v, 0))
	m.Restart()
	m.audit()
}
