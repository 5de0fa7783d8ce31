package hostvol

import "github.com/hostpath-csi/hostpath-csi/internal/records/recovery"

type (
	// RecoveryConfig says where the offline commands find a node's data. The driver must be stopped.
	RecoveryConfig = recovery.RecoveryConfig
	// Recovered tells what a state holds.
	Recovered = recovery.Recovered
)

// Check reads the state as a start of the driver would, and changes nothing.
func Check(cfg RecoveryConfig) (Recovered, error) { return recovery.Check(cfg) }

// Rebuild makes a new state from what is on the disks. A state that can still be read is kept, and added to.
func Rebuild(cfg RecoveryConfig) (Recovered, error) { return recovery.Rebuild(cfg) }

// Restore puts a backup in the state's place, brought up to date with what is on the disks.
func Restore(cfg RecoveryConfig, backupFile string) (Recovered, error) {
	return recovery.Restore(cfg, backupFile)
}
