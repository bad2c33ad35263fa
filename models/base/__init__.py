"""What every other package uses: errors, units, option declarations and operators."""
