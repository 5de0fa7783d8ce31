package reliability_test

import (
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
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

func TestWhatIsAcknowledgedAfterAFailedDeleteIsKept(t *testing.T) {
	t.Parallel()
	need(t)
	m := newMachine(t, layout{})
	c := m.newClient()
	published, recreated := c.make(c.create(plainDir)), c.make(c.create(plainDir))
	c.do(c.snapshot(published))
	for _, v := range c.volumes {
		m.Arm("delete.intent.after", "error")
		rig.WantError(t, v.Delete(), codes.Internal, "injected")
	}
	m.Arm("snapshot.delete.intent.after", "error")
	rig.WantError(t, m.DeleteSnapshot(c.snapshots[0].id), codes.Internal, "injected")

	c.do(published.publish())
	c.do(c.write(published, 0))
	m.Create(recreated.Spec)
	_, err := published.Snapshot(c.snapshots[0].name, nil)
	rig.Check(t, err)
	m.Restart()
	m.audit()
}
